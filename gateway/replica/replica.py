"""One gateway process: its parts, how they start, and how they drain."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from gateway.authority import access, key_secrets
from gateway.authority.access import Access
from gateway.authority.policy.evaluator import PolicyEvaluator
from gateway.authority.tokens import Authenticator
from gateway.config.settings import Config
from gateway.engine.admit import Admitter
from gateway.engine.background import repeat
from gateway.engine.capacity import Capacity
from gateway.engine.carriers.kinds import ToolCarriers
from gateway.engine.carriers.ticket_signer import TicketSigner
from gateway.engine.dispatch import Dispatcher
from gateway.engine.keyless import KeylessCalls
from gateway.engine.lease import RENEWALS_PER_LEASE, Lease
from gateway.engine.mcp.calls import McpCalls
from gateway.engine.mcp.sessions import Sessions
from gateway.engine.payloads import Payloads
from gateway.engine.perform import Performer
from gateway.engine.permit import Permitter
from gateway.engine.recover import Recoverer
from gateway.engine.revoked_tokens import RevokedTokenCheck
from gateway.engine.runs import Runs
from gateway.engine.settle import Settler
from gateway.engine.waiters import Waiters
from gateway.model.key_secret import KeySecret
from gateway.replica import disk_check
from gateway.replica.receipt_jobs import ReceiptJobs
from gateway.replica.retention import EXCESS_SECONDS, Retention
from gateway.store import authority
from gateway.store.postgres.database import Database
from gateway.store.postgres.endpoint import Endpoint

log = logging.getLogger(__name__)

# Pools connect on demand. The request path's batches are few, so it rarely uses more than three.
_REQUEST_CONNECTIONS = 12
_BACKGROUND_CONNECTIONS = 3
_SCAN_SECONDS = 0.2


class Replica:
    """Made by `start`."""

    def __init__(
        self, config: Config, endpoint: Endpoint, gateway_name: str, secret: KeySecret
    ) -> None:
        server = config.server
        self.config, self.name = config, gateway_name
        self.draining = False
        self._closing = asyncio.Event()

        # Waiting for the authority lock can use up a pool, so recovery and the API have their own.
        database = Database(endpoint, _REQUEST_CONNECTIONS, endpoint.deadline_seconds)
        background = Database(endpoint, _BACKGROUND_CONNECTIONS, endpoint.deadline_seconds)
        self.access = Access(config, Database(endpoint, access.CONNECTIONS))
        self.receipt_jobs = ReceiptJobs(self.access, endpoint)
        self._databases = [database, background, self.access.database, *self.receipt_jobs.databases]
        self.evaluator = PolicyEvaluator(config.policy, database)
        self.ticket_signer = TicketSigner(config, background)
        self._tools = ToolCarriers(
            config, gateway_name, database, self.evaluator, self.ticket_signer
        )
        carriers = self._tools.all
        self._lease = Lease(
            endpoint, server.lease_seconds, [*self._databases, *self._tools.databases]
        )

        self.capacity = Capacity(config)
        self.authenticator = Authenticator(
            database, server.database_timeout_seconds, secret, config.oidc.values()
        )
        self.revoked_tokens = RevokedTokenCheck(
            database, self._lease, server.database_timeout_seconds
        )
        self._waiters = Waiters(database)
        payloads = Payloads(database, server.database_timeout_seconds)
        self.permitter = Permitter(
            config, gateway_name, database, self.evaluator, payloads, self.capacity
        )
        self._dispatcher = Dispatcher(
            carriers, database, self._lease, Settler(database, self._waiters)
        )
        self._admitter = Admitter(
            config,
            gateway_name,
            secret,
            database,
            self.evaluator,
            self._lease,
            self._dispatcher,
            self._closing,
        )
        self.performer = Performer(
            server, carriers, self._admitter, self._waiters, payloads, self._closing
        )
        self.keyless = KeylessCalls(self.performer, carriers)
        self.mcp = McpCalls(
            config,
            self._tools.mcp,
            database,
            self.evaluator,
            self.performer,
            payloads,
            Sessions(database, self._waiters),
        )
        self._recoverer = Recoverer(
            carriers,
            background,
            self._lease,
            self._admitter,
            payloads,
            self.capacity,
            server.lease_seconds,
        )
        self.disk = disk_check.DiskCheck(background, self._databases)
        self._retention = Retention(config, background)
        self.runs = Runs(self.access, background, self._waiters, self._lease, secret)

    @property
    def ready(self) -> bool:
        return self._lease.live and self.disk.has_space and not self.draining

    async def drain(self) -> None:
        """Take no new work, and let what is running finish and settle."""
        self.draining = True
        give_up = time.monotonic() + self.config.server.drain_seconds
        # First the attempts, with their duplicates still attached; then the requests that remain.
        while (self._admitter.busy or self._dispatcher.busy) and time.monotonic() < give_up:
            await asyncio.sleep(0.02)
        self._closing.set()
        self._waiters.wake_all()
        while self._working and time.monotonic() < give_up:
            await asyncio.sleep(0.02)

    async def give_up(self) -> None:
        """End a drain. The callers of effects that still run are told to ask again."""
        self.draining = True
        self._closing.set()
        self._waiters.wake_all()
        if self._dispatcher.busy:
            log.warning("stopping with effects still running: recovery will take them")
        await self._dispatcher.close()

    @property
    def _working(self) -> bool:
        return self._admitter.busy or self._dispatcher.busy or self.capacity.busy

    async def _recover_once(self) -> bool:
        return not self.draining and await self._recoverer.run_once()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for close in (
                *(database.close for database in self._databases),
                *(self._tools.close, self.evaluator.close, self.authenticator.close),
            ):
                stack.push_async_callback(close)
            stack.push_async_callback(self.mcp.sessions.close)
            stack.push_async_callback(self.receipt_jobs.close)
            await self.receipt_jobs.start()
            stack.push_async_callback(self._lease.hand_back)
            stack.push_async_callback(self._dispatcher.close)
            stack.push_async_callback(self._recoverer.close)
            await self.evaluator.refresh()
            await self._lease.run_once()
            lease_seconds = self.config.server.lease_seconds
            for loop in (
                repeat("the lease", self._lease.run_once, lease_seconds / RENEWALS_PER_LEASE),
                repeat("recovery", self._recover_once, min(_SCAN_SECONDS, lease_seconds / 5)),
                repeat("retention", self._retention.run_once, self._retention.interval_seconds),
                repeat("postponing", self._dispatcher.postpone, lease_seconds / RENEWALS_PER_LEASE),
                repeat("counting refusals", self._retention.count_refusals, 1),
                repeat("keeping to shares", self._retention.drop_excess, EXCESS_SECONDS),
                repeat("taking calls", self.disk.run_once, disk_check.INTERVAL_SECONDS),
                *self.runs.loops(),
                *self.receipt_jobs.loops(),
            ):
                stack.push_async_callback(_stop, asyncio.create_task(loop))
            yield


@asynccontextmanager
async def start(config: Config, endpoint: Endpoint) -> AsyncIterator[Replica]:
    database = Database(endpoint, 1)
    try:
        async with database.transaction() as tx:
            name = config.server.name or await authority.gateway_name(tx)
            secret = await key_secrets.in_use(tx, config.receipts)
    finally:
        await database.close()
    replica = Replica(config, endpoint, name, secret)
    async with replica.running():
        yield replica


async def _stop(task: asyncio.Task[object]) -> None:
    task.cancel()
    await asyncio.wait([task])
