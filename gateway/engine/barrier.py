"""The revocation barrier: what was admitted before authority ended, and may still land."""

import asyncio
from collections.abc import Sequence

from gateway.engine.office import Office
from gateway.engine.views import Barrier, EffectView
from gateway.model.effect import Effect, Recovery
from gateway.model.states import State
from gateway.store import search

_POLL_SECONDS = 0.1
# An owner reports by its attempt's deadline. One that is this much later is not going to.
_GRACE_SECONDS = 2


async def behind(office: Office, admitted: Sequence[Effect], wait: bool) -> Barrier:
    """With `wait`, return only when none of these attempts is running."""
    attempts = {effect.id: effect.attempt for effect in admitted}
    running = [effect for effect in admitted if effect.state is State.RUNNING]
    in_doubt = [effect for effect in admitted if effect.state is State.IN_DOUBT]
    while wait and running:
        await asyncio.sleep(_POLL_SECONDS)
        async with office.database.transaction() as tx:
            latest = await search.by_ids(tx, list(attempts))
        running, in_doubt = [], []
        for effect in latest:
            ours = effect.state is State.RUNNING and effect.attempt == attempts[effect.id]
            overdue = (
                effect.deadline and (tx.now - effect.deadline).total_seconds() > _GRACE_SECONDS
            )
            if ours and not overdue:
                running.append(effect)
            # A SQL tool's attempt checks authority before it commits, so it leaves no doubt.
            elif effect.doubt or (ours and effect.terms.recovery is not Recovery.TRANSACTION):
                in_doubt.append(effect)
    return Barrier(
        running=list(map(EffectView.of, running)), in_doubt=list(map(EffectView.of, in_doubt))
    )
