"""Asking the gateway to undo effects, and following it. It sends the undos itself. No I/O."""

import logging
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypedDict
from urllib.parse import quote

from effect_client._calls import calls, retries
from effect_client._calls.plans import NoResponse, Plan, Request, Sleep
from effect_client._calls.retries import Gateways, Reply, RetryAction
from effect_client.errors import (
    ApprovalPending,
    BudgetExhausted,
    Conflict,
    Denied,
    EffectError,
    GatewayUnreachable,
    InProgress,
    NoAnswer,
    ToolUnreachable,
    Unavailable,
    UndoIncomplete,
)
from effect_client.messages import Answer
from effect_client.protocol.problems import Next
from effect_client.records import Effect, Recall

log = logging.getLogger("effect_client")

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.05, 2.0
_MIN_LOOK_SECONDS = 2.0  # for one look at a recall, even past the deadline
_PAGE_SIZE = 1000


class Source(TypedDict, total=False):
    """One of `caller`, `grant` and `run`. Beside `run`, `caller` and `user` say whose it is."""

    caller: str
    grant: str
    run: str
    user: str
    since: datetime | str  # a time, or an age such as "1h"


def of_effect(gateways: Gateways, effect_id: str, reason: str | None) -> Plan[Effect]:
    waits_for_approval = calls.waits_for_approval(gateways, {})

    def decide(reply: Reply) -> RetryAction:
        is_final = isinstance(reply, ApprovalPending) and not waits_for_approval
        # Here its `Retry-After` does not tell when the budget has room again.
        if is_final or isinstance(reply, BudgetExhausted):
            return RetryAction.FINISH
        return retries.default_action(reply)

    target = f"/v1/effects/{quote(effect_id, safe='')}/undo"
    request = Request.encode("POST", target, json={"reason": reason})
    try:
        return Effect.of((yield from _order(gateways, request, None, decide)))
    except (Conflict, Denied, BudgetExhausted, ToolUnreachable) as refusal:
        refusal.happened = False
        raise


def of_run(
    gateways: Gateways, run_id: str, worker_id: str | None, reason: str | None, seconds: float
) -> Plan[Recall]:
    """End the run and begin its undoing. A worker that has died holds it until its lease ends."""

    def decide(reply: Reply) -> RetryAction:
        is_held = isinstance(reply, Conflict) and reply.state == "running"
        return RetryAction.RETRY if is_held else retries.default_action(reply)

    body = {"id": run_id, "worker": worker_id, "reason": reason}
    request = Request.encode("POST", "/v1/runs/undo", json=body)
    return Recall.of((yield from _order(gateways, request, seconds, decide)))


def plan_recall(gateways: Gateways, source: Source) -> Plan[Recall]:
    request = Request.encode("POST", "/v1/recalls/plan", json=_named(source))
    return Recall.of((yield from gateways.ask(request)))


def start_recall(gateways: Gateways, source: Source, reason: str | None) -> Plan[Recall]:
    request = Request.encode("POST", "/v1/recalls", json=_named(source) | {"reason": reason})
    return Recall.of((yield from _order(gateways, request, None, retries.default_action)))


def follow(gateways: Gateways, recall: Recall | str, seconds: float) -> Plan[Recall]:
    """It only reads: to ask for the recall again would send its refused undos again."""
    seen, recall_id = (recall, recall.id) if isinstance(recall, Recall) else (None, recall)
    if not recall_id:
        raise ValueError("This recall is only a plan. Start it first.")
    deadline, pause = time.monotonic() + seconds, _FIRST_POLL_SECONDS
    while True:
        spare = max(deadline - time.monotonic(), _MIN_LOOK_SECONDS)
        try:
            seen = yield from _look(gateways, recall_id, spare)
        except EffectError as error:
            if seen is None:
                raise
            raise _incomplete(seen, f"The gateway has not said more since. {error}") from error
        if not seen.active:
            break
        if (spare := deadline - time.monotonic()) <= 0:
            raise _incomplete(seen, "The gateway goes on with it.")
        yield Sleep(min(pause, spare))
        pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
    if not seen.finished:
        raise _incomplete(seen, "Mend the cause, and ask for the undoing again.")
    if seen.left:
        log.warning("recall %s left effects that cannot be undone: %s", recall_id, seen)
    return seen


def _look(gateways: Gateways, recall_id: str, seconds: float) -> Plan[Recall]:
    """Once it has come to rest, with every page of what is left."""
    target = f"/v1/recalls/{quote(recall_id, safe='')}"
    request = Request.encode("GET", target, {"limit": _PAGE_SIZE})
    fields = page = yield from gateways.ask(request, seconds)
    while page["next"] and not fields["active"]:
        request = Request.encode("GET", target, {"before": page["next"], "limit": _PAGE_SIZE})
        page = yield from gateways.ask(request, seconds)
        fields = fields | {"left": fields["left"] + page["left"], "next": page["next"]}
    return Recall.of(fields)


def _incomplete(recall: Recall, outlook: str) -> UndoIncomplete:
    first = next((each for each in recall.left if each.verdict != "impossible" and each.why), None)
    cause = f" Effect {first.effect_id} ({first.action}): {first.why}" if first else ""
    error = UndoIncomplete(f"The undoing is not complete: {recall}.{cause} {outlook}")
    error.members = recall.fields
    if recall.active:
        error.next = Next.RETRY_SAME_KEY.value
    return error


def _order(
    gateways: Gateways,
    request: Request,
    seconds: float | None,
    decide: Callable[[Reply], RetryAction],
) -> Plan[Any]:
    """Ask for something that the gateway carries on with, even if its answer is lost."""
    may_have_begun = False

    def noting(reply: Reply) -> RetryAction:
        nonlocal may_have_begun
        if isinstance(reply, NoResponse):
            may_have_begun |= reply.maybe_sent
        elif isinstance(reply, Answer):
            may_have_begun |= retries.is_proxy_failure(reply)
        else:
            may_have_begun |= isinstance(reply, InProgress | ApprovalPending | Unavailable)
        return decide(reply)

    try:
        return (yield from gateways.ask(request, seconds, noting))
    except (GatewayUnreachable, Unavailable) as error:
        if not may_have_begun:
            raise
        raise NoAnswer(f"The undoing may have begun. It is safe to ask again. {error}") from error


def _named(source: Source) -> dict[str, Any]:
    if unknown := source.keys() - Source.__optional_keys__:
        known = ", ".join(Source.__annotations__)
        raise TypeError(f"A recall has no {', '.join(sorted(unknown))}. It takes {known}.")
    since = source.get("since")
    return {**source, "since": since.isoformat() if isinstance(since, datetime) else since}
