"""Reading stored requests and answers, always outside the authority lock."""

import asyncio

from gateway.store import effects
from gateway.store.batcher import Batcher
from gateway.store.database import Database

# A larger message is read by itself, so that a batch stays small.
_BATCHED_BYTES = 64 * 1024

_Place = tuple[str, int | None]


class Payloads:
    def __init__(self, database: Database, timeout_seconds: float) -> None:
        self._database = database
        self._small: Batcher[_Place, bytes | None] = Batcher(
            self._read_small, timeout_seconds=timeout_seconds
        )
        self._large = asyncio.Semaphore(2)

    async def read(self, effect_id: str, revision: int | None) -> bytes | None:
        """None where nothing was stored, or it has been erased."""
        if revision is None:
            return None
        message = await self._small.submit((effect_id, revision))
        if message != b"":
            return message
        async with self._large, self._database.transaction() as tx:
            return (await effects.payloads(tx, [(effect_id, revision)]))[0]

    async def _read_small(self, places: list[_Place]) -> list[bytes | None]:
        async with self._database.transaction(planned_once=True) as tx:
            return await effects.payloads(tx, places, _BATCHED_BYTES)
