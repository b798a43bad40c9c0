"""Whether the running code is a tool that a framework has called for its model.

A tool with a key of its own needs no adapter, so the frameworks themselves are asked. None is
imported: one that the program has not loaded is not calling it.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_IN_A_TOOL: dict[str, Callable[[Any], object]] = {
    "langgraph.config": lambda module: "lc_tool_call_id" in module.get_config()["metadata"],
    "agents.tracing": lambda module: module.get_current_span().span_data.type == "function",
    "pydantic_ai._run_context": lambda module: module.get_current_run_context().tool_call_id,
}


def in_a_tool() -> bool:
    for name, ask in _IN_A_TOOL.items():
        # Outside a run each fails in its own way, and so may a version that we do not know.
        with suppress(Exception):
            if name in sys.modules and ask(sys.modules[name]):
                return True
    return False
