"""effect-gateway recall"""

from __future__ import annotations

import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli import common
from gateway.cli.common import AsJson, Reason, actor, plain, say
from gateway.model.errors import GatewayError
from gateway.model.recalls import BLOCKING, Verdict

if TYPE_CHECKING:
    from gateway.admin.recalls.sources import Named
    from gateway.admin.recalls.views import Plan, RecallView
    from gateway.authority.access import Access
    from gateway.model.changes.actions import Actor

app = typer.Typer()

NO_GATEWAY = "No gateway is running, and only a gateway calls tools."
_POLL_SECONDS, _PROGRESS_SECONDS = 0.2, 2
# For what only waits, such as an undo whose tool is down.
_PATIENCE_SECONDS = 60
_NO_ROLLBACK = "An undo is a new call and no rollback: it does not check what has changed since."


@app.command()
def recall(
    caller: Annotated[str | None, typer.Option(help="Revoke it, and undo its effects.")] = None,
    grant: Annotated[str | None, typer.Option(help="Revoke it, and undo what it allowed.")] = None,
    run: Annotated[str | None, typer.Option(help="End it, and undo its steps.")] = None,
    since: Annotated[
        str | None, typer.Option(help="Such as 1h, or a time with its offset.")
    ] = None,
    user: common.User = None,
    plan: Annotated[bool, typer.Option("--plan", help="Only show the plan.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    reason: Reason = None,
    as_json: AsJson = False,
) -> None:
    """Stop a caller, a grant or a run, and undo its effects, newest first. It can resume."""
    from gateway.admin.recalls import planning
    from gateway.admin.recalls.sources import Named

    named, by = Named(caller, grant, run, since, user), actor(reason)
    planned = common.run(lambda access: planning.plan(access, None, named))
    if plan and as_json:
        common.print_json(planned)
    elif not as_json:
        _print_plan(planned)
    if plan:
        return
    if not yes and (as_json or not _agrees()):
        raise GatewayError("Nothing was changed. To go ahead without the question, add --yes.")
    agreed = replace(named, planned_since=planned.since)
    done = common.run(lambda access: _carry_out(access, by, agreed, as_json))
    if done.active or any(done.counts[each] for each in (*BLOCKING, Verdict.TO_UNDO)):
        raise GatewayError("The recall is not finished. Run the same command again to go on.")


def _agrees() -> bool:
    print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _print_plan(plan: Plan) -> None:
    since = f"since {plain(plan.since)}" if plan.since else "of all time"
    print(f"{'Resuming the' if plan.id else 'A'} recall of the {plan.of}'s effects {since}.")
    print(plain(plan.stops))
    if plan.by_action:
        rows = [(e.action, e.verdict, f"{e.effects:,}", e.why) for e in plan.by_action]
        common.print_table(("action", "plan", "effects", "why"), rows)
    print(_NO_ROLLBACK if plan.by_action else "It has no such effects.", flush=True)
    for warning in plan.warnings:
        say(f"warning: {warning}")


async def _carry_out(access: Access, by: Actor, named: Named, as_json: bool) -> RecallView:
    import asyncio

    from gateway.admin.recalls import recalling

    begun = await recalling.start(access, by, named)
    assert begun.id is not None
    try:
        await _follow(access, begun.id)
    except asyncio.CancelledError:
        await recalling.stop(access, by, begun.id)
        say("Stopped. The same command resumes it.")
        raise
    done = page = await recalling.show(access, None, begun.id, limit=1000)
    if as_json:
        common.print_json(done)
        return done
    while page.left:
        rows = [(e.effect_id, e.action, e.verdict, e.undo_id, e.why) for e in page.left]
        common.print_table(("not undone", "action", "verdict", "undo", "why"), rows)
        if page.next is None:
            break
        page = await recalling.show(access, None, begun.id, page.next, 1000)
    print(_counted(done))
    return done


async def _follow(access: Access, recall_id: str) -> None:
    import asyncio

    from gateway.admin.recalls import recalling

    moved_at = said_at = time.monotonic()
    last = None
    while True:
        began = time.monotonic()
        now = await recalling.show(access, None, recall_id, limit=1)
        if not now.active:
            return
        if not await recalling.has_gateway(access):
            say(f"{NO_GATEWAY} The first to start goes on with this recall.")
            return
        if now.counts != last:
            last, moved_at = now.counts, began
        elif not now.counts[Verdict.TO_UNDO] and began - moved_at > _PATIENCE_SECONDS:
            say("The gateway goes on with what is waiting.")
            return
        if began - said_at >= _PROGRESS_SECONDS and moved_at > said_at:
            say(_counted(now))
            said_at = began
        # Counting a long list takes time of the database that the undos need.
        await asyncio.sleep(max(_POLL_SECONDS, 10 * (time.monotonic() - began)))


def _counted(recall: RecallView) -> str:
    others = [
        f", {count:,} {verdict.replace('_', ' ')}"
        for verdict, count in recall.counts.items()
        if count and verdict is not Verdict.UNDONE
    ]
    undone, listed = recall.counts[Verdict.UNDONE], sum(recall.counts.values())
    return f"{undone:,} of {listed:,} undone{''.join(others)}."
