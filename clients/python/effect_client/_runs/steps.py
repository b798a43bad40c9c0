"""Where a call finds out whether it is a step of a run. No I/O."""

from dataclasses import replace
from typing import cast

from effect_client import _context, keys
from effect_client._calls import calls
from effect_client._calls.calls import CallOptions, CallState
from effect_client._calls.plans import Plan
from effect_client._calls.retries import Gateways, positive
from effect_client._context import Branch
from effect_client._runs.journal import Journal
from effect_client.messages import Answer


def current_branch() -> Branch[Journal] | None:
    """None outside a run."""
    return cast("Branch[Journal] | None", _context.current())


def start_call(
    gateways: Gateways,
    tool: str,
    method: str,
    path: str,
    options: CallOptions,
    *,
    streamed: bool = False,
) -> tuple[CallState, Plan[Answer]]:
    """Every call of a client, a run or an HTTP hook begins here."""
    call = calls.prepare(tool, method, path, options)
    call.request = replace(call.request, streamed=streamed)
    call.waits_for_approval = calls.waits_for_approval(gateways, options)
    seconds = options.get("deadline_seconds", gateways.deadline_seconds)
    if branch := current_branch():
        own_key = options.get("key") is not None or keys.current_key() is not None
        positive("deadline_seconds", seconds)  # before the call takes a position
        return call, branch.journal.call(branch, gateways, call, seconds, own_key)
    return call, calls.perform(gateways, call, seconds)
