"""Keys for MCP clients, from `keyed` or from a run. It imports no SDK, so it fits any version."""

import json
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from effect_client import branches, journal, meta
from effect_client.errors import NoStableKey
from effect_client.keys import Part, keyed

log = logging.getLogger("effect_client")

Arguments = Mapping[str, Any] | None

# Calls whose next round never comes are forgotten past this.
_MAX_UNFINISHED = 1000


def call_meta(name: str, arguments: Arguments = None) -> dict[str, Any]:
    """For `call_tool(name, arguments, meta=...)`. Empty outside `keyed` and outside a run."""
    return as_meta(_headers(name, arguments))


class Keys:
    """For version 2 of the official SDK: `Client(..., middleware=[Keys()])`."""

    def __init__(self) -> None:
        self._unfinished: dict[tuple[Any, ...], dict[str, Any]] = {}

    async def __call__(self, message: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
        if message.method != "tools/call" or meta.KEY in message.meta:
            return await call_next(message)
        params = message.params
        name, arguments = params["name"], params.get("arguments")
        call = (name, _content(arguments), branches.current())
        marks = None
        # In a run, a later round must not become another step.
        if "requestState" in params or "inputResponses" in params:
            marks = self._unfinished.pop((*call, params.get("requestState")), None)
        marks = marks or call_meta(name, arguments)
        result = await call_next(message.with_meta(marks))
        if result.get("resultType") == "input_required":
            self._unfinished[*call, result.get("requestState")] = marks
            if len(self._unfinished) > _MAX_UNFINISHED:
                del self._unfinished[next(iter(self._unfinished))]
        return result


def step_headers(
    step: Callable[[], Iterable[Part]], name: str, arguments: Arguments
) -> dict[str, str]:
    """For a framework's hook. A run outranks `step`, which names the framework's own.

    With neither it gives no key: only the gateway knows whether this tool needs one.
    """
    if branches.current() is not None:
        return _headers(name, arguments)
    try:
        with keyed(*step()):
            return _headers(name, arguments)
    except NoStableKey as reason:
        log.warning("the MCP tool %s is called with no key: %s", name, reason)
        return {}


def as_meta(headers: Mapping[str, str]) -> dict[str, Any]:
    return {
        name if name == "traceparent" else meta.PREFIX + name: value
        for name, value in headers.items()
    }


def _headers(name: str, arguments: Arguments) -> dict[str, str]:
    return journal.marks("tools/call", name, content=_content(arguments))


def _content(arguments: Arguments) -> bytes:
    return json.dumps(arguments or {}, sort_keys=True, default=str).encode()
