"""Asking for a recall, within the transaction of whoever asks."""

import uuid

from gateway.engine import run_endings
from gateway.model.call import Identity
from gateway.model.changes import runs
from gateway.model.changes.actions import Actor
from gateway.model.effect import Effect
from gateway.model.recalls import COMMAND_LINE, Of, Recall, Source
from gateway.store import effects, recalls
from gateway.store.postgres.database import Transaction


async def keep(
    tx: Transaction, source: Source, actor: Actor, *, as_agent: bool, edition: str = ""
) -> Recall:
    identity = actor.identity
    asked = Recall(
        str(uuid.uuid4()),
        source.of,
        source.name,
        edition,
        principal=identity.principal if identity and as_agent else "",
        since=source.since,
        caller=source.caller,
        actor=actor.name,
        credential_id=identity.credential_id if identity else COMMAND_LINE,
        claims=identity.claims if identity and as_agent else None,
        started_at=tx.now,
    )
    return await recalls.keep(tx, asked)


async def at_once(
    tx: Transaction, source: Source, actor: Actor, *, as_agent: bool, edition: str = ""
) -> Recall:
    """For an effect or a run, whose list is short. One that is under way is left to go on."""
    recall = await keep(tx, source, actor, as_agent=as_agent, edition=edition)
    if recall.holder is None:
        ids, before = await recalls.scan(tx, source, None)
        await recalls.add(tx, recall, ids)
        while before is not None:
            ids, before = await recalls.scan(tx, source, before)
            await recalls.add(tx, recall, ids)
        await recalls.start(tx, recall.id)
    return recall


async def end_for_good(tx: Transaction, run: Effect, actor: Actor) -> None:
    """After this the run takes no further step. Its row must be taken first."""
    if change := runs.before_undoing(run, actor, tx.now):
        await effects.write(tx, [change])  # it takes hold, since the row is locked
    await run_endings.stop_steps(tx, run)


async def undo_run(
    tx: Transaction, run: Effect, agent: Identity, reason: str | None = None
) -> Recall:
    actor = Actor(agent.caller, reason, agent)
    await end_for_good(tx, run, actor)
    return await at_once(tx, Source(Of.RUN, run.id, run.caller), actor, as_agent=True)


async def after_ending(tx: Transaction, run: Effect) -> None:
    """Undo a run that asked for that, if no worker will try it again."""
    if runs.has_failed_for_good(run) and run.terms.undo_on_failure and run.credential_id:
        await undo_run(
            tx, run, Identity(run.caller, run.credential_id, run.claims, user_id=run.user_id)
        )
