"""Settle: outcomes are recorded in shared transactions, and kept in memory until they are."""

import asyncio
import logging

from gateway.engine import observed
from gateway.engine.attach import Watcher
from gateway.model import outcomes
from gateway.model.effect import Effect
from gateway.model.outcomes import Outcome
from gateway.store import effects
from gateway.store.batcher import Batcher
from gateway.store.database import Contended, Database, DatabaseAway
from gateway.telemetry import metrics

log = logging.getLogger(__name__)

_Report = tuple[Effect, Outcome]  # the claim, and what came of it
_MAX_PAUSE_SECONDS = 0.5


class Settler:
    def __init__(self, database: Database, watcher: Watcher) -> None:
        self._database, self._watcher = database, watcher
        self._batcher: Batcher[_Report, Effect] = Batcher(self._run, size=_size)

    async def settle(self, claimed: Effect, outcome: Outcome) -> Effect:
        """The effect as it stands afterwards. This outlasts any outage of the database."""
        try:
            return await self._persist(claimed, outcome)
        except asyncio.CancelledError:
            status = outcome.answer and outcome.answer.status
            log.error(
                "effect %s: stopping with attempt %d unrecorded: %s (status %s)",
                claimed.id,
                claimed.attempt,
                outcome.state,
                status,
            )
            raise

    async def _persist(self, claimed: Effect, outcome: Outcome) -> Effect:
        pause = 0.02
        while True:
            try:
                effect = await self._batcher.submit((claimed, outcome))
            except (DatabaseAway, Contended) as error:
                log.debug("effect %s is not settled yet: %s", claimed.id, error)
                await asyncio.sleep(pause)
                pause = min(pause * 2, _MAX_PAUSE_SECONDS)
            else:
                self._watcher.notice(effect.id, effect.revision)
                return effect

    async def _run(self, reports: list[_Report]) -> list[Effect]:
        # Nearly always the row is still as it was claimed, so it is not read first.
        current = [claimed for claimed, _ in reports]
        async with self._database.transaction(planned_once=True) as tx:
            unwritten = list(range(len(reports)))
            while unwritten:
                changes = {
                    index: change
                    for index in unwritten
                    if (change := outcomes.settle(current[index], *reports[index], tx.now))
                }
                written = await observed.settle(tx, list(changes.values()))
                unwritten = []
                for (index, change), took_hold in zip(changes.items(), written, strict=True):
                    current[index] = change.after
                    if not took_hold:
                        unwritten.append(index)
                if unwritten:
                    keys = [current[index].key_digest for index in unwritten]
                    latest = await effects.by_key(tx, keys)
                    for index, key in zip(unwritten, keys, strict=True):
                        current[index] = latest[key]
        metrics.BATCH_SIZE.observe(len(reports), "settle")
        return current


def _size(report: _Report) -> int:
    answer = report[1].answer
    return len(answer.body) if answer else 0
