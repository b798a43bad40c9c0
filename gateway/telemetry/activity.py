"""What a task is working on: a call, an attempt or a recovery. It labels logs and spans."""

import logging
import re
from contextvars import ContextVar
from time import monotonic
from typing import TYPE_CHECKING, Self

from gateway.model.effect import Effect
from gateway.model.problems import Code
from gateway.telemetry import metrics, tracing
from gateway.telemetry.metrics import ANSWERED, REPLAYED

if TYPE_CHECKING:
    from opentelemetry.trace import Span

CALL_LOG = logging.getLogger("gateway.calls")

# W3C Trace Context. A later version may add fields, and an id of zeros is none.
_TRACEPARENT = re.compile(
    r"(?:(00)|(?!00|ff)[0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
    r"(?(1)|(?:-.*)?)"
)
_FAULTS = frozenset(code for code in Code if code.status >= 500)


class Activity:
    # Defaults on the class cost a call nothing until it sets them.
    trace_id: str | None = None
    effect: Effect | None = None
    asked: tuple[str | None, str | None] = (None, None)  # caller and action, where it has no effect
    span: "Span | None" = None
    aside_seconds = 0.0  # that were not the gateway's: an upload, the tool's own work
    attached = False  # it has waited for an attempt that was not its own
    at_tool = False  # its attempt is under way, so the tool's time is not known yet

    def names(self) -> dict[str, str | None]:
        effect = self.effect
        caller, action = (effect.caller, effect.action) if effect else self.asked
        return {"effect_id": effect.id if effect else None, "caller": caller, "action": action}

    def enter(self, span: "Span") -> None:
        self.span, self.trace_id = span, f"{span.get_span_context().trace_id:032x}"


current: ContextVar[Activity | None] = ContextVar("activity", default=None)


class Served(Activity):
    """One tool call, for the length of a `with` block. It opens the server's span.

    `tool` and the trace's context may be any text of the caller's. Give `trace_id` to the call,
    for its receipts, and say how it was `answered`.
    """

    _result: str = Code.UNAVAILABLE  # of a call that is cut off
    _status: int | None = None

    def __init__(
        self,
        tool: str,
        traceparent: str | None = None,
        tracestate: str | None = None,
        verb: str = "execute_tool",
    ) -> None:
        self._tool = tool if tool in metrics.tools else metrics.OTHER_TOOL
        self._verb, self._began = verb, monotonic()
        parent = _parent(traceparent)
        if tracing.tracer is not None:
            self.enter(tracing.tracer.serve(verb, parent and parent[0], tracestate))
        elif parent:
            self.trace_id = parent[2]

    def __enter__(self) -> Self:
        self._token = current.set(self)
        return self

    def answered(self, result: str, status: int | None = None) -> None:
        """`result` is `answered`, `replayed`, `read`, or a problem's code."""
        self._result, self._status = result, status
        if result in (ANSWERED, REPLAYED) and not (self.attached or self.at_tool):
            metrics.OVERHEAD.observe(monotonic() - self._began - self.aside_seconds, result)

    def __exit__(self, *exception: object) -> None:
        metrics.CALLS.add(self._tool, self._result)
        if CALL_LOG.isEnabledFor(logging.INFO):
            seconds = round(monotonic() - self._began, 6)
            facts = {"tool": self._tool, "result": self._result, "status": self._status}
            CALL_LOG.info("call", extra={"facts": facts | {"seconds": seconds}})
        if self.span is not None:
            self._end(self.span)
        current.reset(self._token)

    def _end(self, span: "Span") -> None:
        assert tracing.tracer is not None
        names = self.names()
        name = tracing.name_for(self._tool, names["action"])
        span.update_name(f"{self._verb} {name}")
        facts = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "http.response.status_code": self._status,
            **names,
            "result": self._result,
        }
        tracing.tracer.end(span, facts, self._result if self._result in _FAULTS else None)


def trace_id_in(traceparent: str | None) -> str | None:
    parent = _parent(traceparent)
    return parent[2] if parent else None


def _parent(traceparent: str | None) -> re.Match[str] | None:
    return _TRACEPARENT.fullmatch(traceparent.strip()) if traceparent else None


def trace_context() -> dict[str, str]:
    """`traceparent`, and any `tracestate`, of this task's span. Empty while tracing is off."""
    activity = current.get()
    if tracing.tracer is None or activity is None or activity.span is None:
        return {}
    return tracing.tracer.context(activity.span)
