"""This process's lease, and the declaration that another's has run out."""

import logging
import time
import uuid
from collections.abc import Sequence
from weakref import WeakSet

from gateway.model import receipts
from gateway.store import effects, leases
from gateway.store.postgres import clock
from gateway.store.postgres.database import Database
from gateway.store.postgres.endpoint import Endpoint
from gateway.store.postgres.errors import StoreError

log = logging.getLogger(__name__)

# Three renewals in a row can be late before the lease runs out.
RENEWALS_PER_LEASE = 4
_MIN_DEADLINE_SECONDS = 5


class Lease:
    def __init__(self, endpoint: Endpoint, seconds: float, databases: Sequence[Database]) -> None:
        self.owner = ""
        self._seconds = seconds
        # Its own connection, so that no amount of work can starve a renewal.
        self._database = Database(endpoint, 1, max(seconds / 2, _MIN_DEADLINE_SECONDS))
        self._labelled = WeakSet([self._database, *databases])
        self._renewed_at = self._steady_since = float("-inf")
        self._failing = False

    def label(self, database: Database) -> None:
        """Name one more pool's transactions as this owner's."""
        self._labelled.add(database)
        database.label = self._database.label

    @property
    def live(self) -> bool:
        return not self._failing and self.holds(self.owner)

    def holds(self, owner: str | None) -> bool:
        """Whether nobody can have declared this owner dead yet."""
        return owner == self.owner and time.monotonic() < self._renewed_at + self._seconds

    @property
    def steady(self) -> bool:
        """Whether the database has been reachable for a whole lease. Then silence means death."""
        return self.live and self._renewed_at - self._steady_since >= self._seconds

    async def run_once(self) -> None:
        began = time.monotonic()
        try:
            if not (self.owner and await self._renew()):
                await self._join()
                self._steady_since = time.monotonic()
        except StoreError:
            self._failing = True
            raise
        now = time.monotonic()
        if self._failing or now - self._renewed_at > self._seconds * 3 / RENEWALS_PER_LEASE:
            self._steady_since = now
        self._renewed_at, self._failing = began, False

    async def hand_back(self) -> None:
        self._renewed_at = float("-inf")
        try:
            if self.owner:
                async with self._database.transaction() as tx:
                    await clock.share(tx.connection, tx.clock)
                    await leases.leave(tx, self.owner)
        except StoreError as error:
            log.warning("the lease could not be handed back, and will run out: %s", error)
        finally:
            await self._database.close()

    async def expire_leases(self, database: Database) -> None:
        if not self.steady:
            return
        async with database.transaction() as tx:
            for owner in await leases.silent(tx, self._seconds):
                if owner != self.owner and await leases.declare_dead(tx, owner):
                    log.warning("declaring the replica %s dead", owner)
                    receipt = receipts.receipt(
                        receipts.Type.OWNER_DEAD, tx.now, owner=owner, declared_by=self.owner
                    )
                    await effects.write(tx, [], [receipt])

    async def _renew(self) -> bool:
        async with self._database.transaction() as tx:
            await clock.share(tx.connection, tx.clock)
            return await leases.renew(tx, self.owner, self._seconds)

    async def _join(self) -> None:
        if self.owner:
            log.warning("this replica was declared dead as %s, and rejoins", self.owner)
        self._renewed_at, owner = float("-inf"), str(uuid.uuid4())
        async with self._database.transaction() as tx:
            await clock.share(tx.connection, tx.clock)
            await leases.join(tx, owner, self._seconds)
        self.owner = owner
        for database in self._labelled:
            database.label = leases.label(owner)
