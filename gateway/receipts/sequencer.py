"""The sequencer: it numbers committed receipts, extends the tree and signs its head.

Every replica runs one. A round reads and hashes without any lock, and its write holds only if the
log is still as it was read, so there is no leader to lose. The checkpoint is signed only once that
write is acknowledged: nothing is signed that a failover could take back.
"""

import asyncio
import logging
import secrets
import time
from contextlib import suppress

from effect_client.audit import Checkpoint
from gateway.config.settings import Config
from gateway.model.errors import GatewayError
from gateway.receipts import numbering, tree
from gateway.receipts.signing import CannotSign, KeySource, Signer, SigningState
from gateway.store import authority, log_head
from gateway.store.log_head import Head, IdRanges
from gateway.store.log_reads import Row
from gateway.store.postgres.database import Database, Transaction
from gateway.store.postgres.errors import Contended

log = logging.getLogger(__name__)

BATCH = 4096
_SLICE = 512  # receipts hashed before requests get the event loop again: about 3 ms
GAP_CHECK_SECONDS = 5
_STALL_SECONDS = 15  # longer than it takes to evict a frozen transaction
_KEYLESS_SECONDS = 3  # many times what a running replica needs
_POLL_SECONDS = 0.05


class LogRolledBack(GatewayError):
    """The database no longer holds what was signed."""


class Sequencer:
    def __init__(self, database: Database, config: Config) -> None:
        self.database = database
        self.source = KeySource(config)
        self.signing_state = SigningState(config.server.state_dir)
        self.halted: GatewayError | None = None
        self._config = config
        self._signer: Signer | None = None
        self._last_signed: Checkpoint | None = None  # the latest that is known to be signed
        self._own_size = 0  # where our last round left the log
        self._gaps = _Gaps()
        self._round = asyncio.Lock()
        self._signed_size = 0
        self._moved = asyncio.Event()

    def follow(self, config: Config) -> None:
        """After a reload. Another key is read when it is next needed."""
        if config.receipts != self._config.receipts:
            self.source, self._signer = KeySource(config), None
        self._config = config

    async def open(self) -> Head:
        """The log's head. On first use this starts the log and registers its key."""
        async with self.database.transaction() as tx:
            if head := await log_head.read(tx):
                return head
            name = self._config.server.name or await authority.gateway_name(tx)
        signer = Signer.of(name, self.source.load(create=True))
        # A new database under an old name is another log, and must not sign as the old one.
        origin = f"{name}/{secrets.token_hex(4)}" if self.signing_state.latest(name) else name
        async with self.database.transaction() as tx:
            if await log_head.create(tx, name, origin):
                await log_head.add_key(tx, str(signer.key))
        return await self.open()

    async def start(self) -> None:
        """Raises where this process must not serve: its key is unknown, or the database is old."""
        self.signer(await self.open())
        with suppress(Contended):
            await self.run_once()

    def signer(self, head: Head) -> Signer:
        """The key is read again once it is retired, so rotating it needs no restart."""
        if self._signer is None or str(self._signer.key) not in head.live_keys:
            advice = (
                " Replicas share one key: copy it here, or name it in [receipts]. If it is "
                "lost, run `effect-gateway receipts rotate-key`."
            )
            try:
                signer = Signer.of(head.name, self.source.load())
            except CannotSign as error:
                raise CannotSign(f"{error}{advice}") from None
            if str(signer.key) not in head.live_keys:
                raise CannotSign(
                    f"The signing key {self.source} (id {signer.key.id}) is not registered for "
                    f"the log {head.name}, or was retired.{advice}"
                )
            self._signer = signer
        return self._signer

    async def keep_up(self) -> bool:
        """A round for the background loop. What only a person can mend is logged once."""
        try:
            behind = await self.run_once(self._config.receipts.interval_seconds / 2)
        except (CannotSign, LogRolledBack) as error:
            if type(error) is not type(self.halted):
                log.error("receipts are not being signed: %s", error)
            self.halted = error
            return False
        self.halted = None
        return behind

    async def run_once(self, unless_within: float = 0) -> bool:
        """One round. True where more is waiting.

        It leaves the work to a replica that did some in the last `unless_within` seconds.
        """
        async with self._round:
            async with self.database.transaction() as tx:
                head = await self._read(tx)
                signer = self.signer(head)
                age_seconds = (tx.now - head.extended_at).total_seconds()
                if head.size != self._own_size and 0 <= age_seconds < unless_within:
                    return False
                abandoned_below = await self._gaps.abandoned_below(tx, head.unnumbered)
                rows = await log_head.unnumbered(tx, head.unnumbered, BATCH)
                if rows:
                    # The write may reach another primary, which must hold these too.
                    tx.wait_for_standby_on_exit()
            full = len(rows) == BATCH
            if rows or head.unsigned or abandoned_below:
                await self._extend(head, rows, signer, 0 if full else abandoned_below)
            return full

    async def catch_up(self) -> Head:
        """A head whose checkpoint covers every receipt committed before this call."""
        head = await self.open()
        async with self.database.transaction() as tx:
            last_id = await log_head.last_id(tx)
        goal, moved_at = None, time.monotonic()
        while True:
            before = head
            async with self._round, self.database.transaction() as tx:
                head = await self._read(tx)
                if goal is None:
                    waiting = await log_head.unnumbered(tx, head.unnumbered, 1)
                    goal = None if waiting and waiting[0][0] <= last_id else head.size
            if goal is not None and head.checkpoint and head.signed_size >= goal:
                return head
            if head.signed_size != before.signed_size:
                moved_at = time.monotonic()
            try:
                await self.run_once()
            except (CannotSign, Contended) as error:
                # A running replica may do it for us.
                patience = _STALL_SECONDS if isinstance(error, Contended) else _KEYLESS_SECONDS
                if time.monotonic() - moved_at > patience:
                    raise
                await asyncio.sleep(_POLL_SECONDS)

    async def wait_past(self, size: int, seconds: float) -> bool:
        """Whether more than `size` receipts are signed, within `seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._signed_size <= size:
                    await self._moved.wait()
        return self._signed_size > size

    async def _read(self, tx: Transaction) -> Head:
        """The head, once it is shown to hold all that is known to have been signed."""
        while True:
            head, known = await log_head.read(tx), self._last_signed
            if head is None:
                raise LogRolledBack("The database has lost its log. Restart the gateway.")
            if known is not None and known.origin == head.origin:
                break
            # The head is read again after the file, which another process may have just written.
            empty = Checkpoint(head.origin, 0, b"")
            self._last_signed = self.signing_state.latest(head.origin) or empty
        intact = not known.size or known == head.tree
        if not intact and (
            known.size >= head.size or await tree.root(tx, known.size) != known.root
        ):
            raise LogRolledBack(
                f"The log {head.origin} was signed at {known.size:,} receipts, and the database "
                f"no longer holds them (it has {head.size:,}). It may have forgotten keys and "
                "revocations. If it comes from a backup, stop every replica and run "
                "`effect-gateway receipts restore`."
            )
        if head.checkpoint and head.signed_size > known.size:
            self._last_signed = Checkpoint.unverified(head.checkpoint)
        self._announce(head.signed_size)
        return head

    async def _extend(self, head: Head, rows: list[Row], signer: Signer, abandoned: int) -> None:
        added = numbering.begin(head)
        for start in range(0, len(rows), _SLICE):
            numbering.append(added, rows[start : start + _SLICE])
            await asyncio.sleep(0)
        added.unnumbered = [ids for ids in added.unnumbered if ids[1] > abandoned]
        # Also with nothing to add: our own commit proves that what we sign is durable.
        async with self.database.transaction() as tx:
            extended = await log_head.extend(tx, head, added)
        if not extended or not (rows or head.unsigned):
            return
        checkpoint = Checkpoint(head.origin, added.frontier.size, added.frontier.root())
        signed = signer.sign(checkpoint)
        self._last_signed, self._own_size = checkpoint, checkpoint.size
        await asyncio.to_thread(self.signing_state.save, head.origin, signed)
        async with self.database.transaction() as tx:
            published = await log_head.publish(tx, checkpoint, signed, str(signer.key))
        if published:
            self._announce(checkpoint.size)

    def _announce(self, signed_size: int) -> None:
        if signed_size != self._signed_size:
            self._signed_size = signed_size
            self._moved.set()
            self._moved = asyncio.Event()


class _Gaps:
    """Ids that were drawn and never seen. Each is looked for until it provably cannot commit.

    An id below the last one seen was drawn by a transaction that had by then locked the table.
    Once all that held the lock have ended, a further read finds whatever they committed.
    """

    def __init__(self) -> None:
        self._checked_at = time.monotonic()
        self._suspects: tuple[int, set[str]] | None = None  # a bound, and who could fill below it

    async def abandoned_below(self, tx: Transaction, unnumbered: IdRanges) -> int:
        if len(unnumbered) == 1 or time.monotonic() - self._checked_at < GAP_CHECK_SECONDS:
            return 0
        self._checked_at = time.monotonic()
        writers = await log_head.writers(tx)
        bound, earlier = self._suspects or (unnumbered[-1][0], writers)
        remaining = earlier & writers
        self._suspects = (bound, remaining) if remaining else None
        return 0 if remaining else bound
