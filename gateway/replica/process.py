"""One gateway process: how it starts, moves to another configuration, and drains."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager

from gateway.authority import key_secrets
from gateway.config.settings import Config
from gateway.engine import heap
from gateway.engine.background import Job, repeat
from gateway.engine.lease import RENEWALS_PER_LEASE
from gateway.replica import disk_check
from gateway.replica.lasting import Lasting
from gateway.replica.parts import HeldParts
from gateway.replica.replica import Replica
from gateway.store import authority
from gateway.store.postgres.database import Database
from gateway.store.postgres.endpoint import Endpoint

log = logging.getLogger(__name__)

_RETIRING_SECONDS = 0.2  # between looks at what a replaced configuration still uses


class Process:
    """Made by `start`."""

    def __init__(self, lasting: Lasting) -> None:
        self.current: Replica
        self._lasting = lasting
        self._replicas: list[Replica] = []  # the current one last, after those with calls left
        self._jobs: dict[Job, asyncio.Task[None]] = {}
        self._retiring: set[asyncio.Task[None]] = set()

    async def prepare(self, config: Config) -> Replica:
        """All that can fail. Give the result to `switch_to` or to `discard`."""
        parts = HeldParts(self._lasting.parts)
        try:
            earlier = self.current if self._replicas else None
            replica = Replica(config, self._lasting, parts, earlier)
            await replica.evaluator.refresh()
        except BaseException:
            parts.let_go(also_in_use=True)
            raise
        return replica

    def discard(self, prepared: Replica) -> None:
        prepared.parts.let_go()

    def switch_to(self, prepared: Replica) -> None:
        replaced = self.current if self._replicas else None
        for each in self._replicas:
            each.outdated, each.is_replaced = each.tools.unlike(prepared.tools), True
        self._replicas.append(prepared)
        self.current = prepared
        prepared.capacity.apply_limits()
        self._lasting.receipt_jobs.follow(prepared.access)
        stopping = self._run_only([*self._lasting_jobs(), *prepared.jobs()])
        if replaced is not None:
            for name in replaced.outdated:
                self._lasting.former_receivers.add(replaced.config, name)
            self._retiring.add(task := asyncio.create_task(self._retire(replaced, stopping)))
            task.add_done_callback(self._retiring.discard)

    async def drain(self) -> None:
        """Take no new work, and let what is running finish and settle."""
        self._lasting.draining = True
        give_up = time.monotonic() + self.current.config.server.drain_seconds
        # First the attempts, with their duplicates still attached; then the requests that remain.
        while self._has_attempts and time.monotonic() < give_up:
            await asyncio.sleep(0.02)
        self._stop_waiting()
        while (self._has_attempts or self.current.capacity.busy) and time.monotonic() < give_up:
            await asyncio.sleep(0.02)

    async def give_up(self) -> None:
        """End a drain. The callers of effects that still run are told to ask again."""
        self._lasting.draining = True
        self._stop_waiting()
        if any(each.dispatcher.busy for each in self._replicas):
            log.warning("stopping with effects still running: recovery will take them")
        await asyncio.gather(*(each.dispatcher.close() for each in self._replicas))

    @asynccontextmanager
    async def running(self, config: Config) -> AsyncIterator[None]:
        lasting = self._lasting
        async with AsyncExitStack() as stack:
            for database in lasting.databases:
                stack.push_async_callback(database.close)
            stack.push_async_callback(lasting.parts.until_closed)
            first = await self.prepare(config)
            stack.callback(self._let_go_of_all)
            stack.callback(first.parts.let_go, also_in_use=True)
            stack.push_async_callback(lasting.sessions.close)
            stack.push_async_callback(lasting.receipt_jobs.close)
            await lasting.receipt_jobs.start()
            stack.push_async_callback(lasting.lease.hand_back)
            await lasting.lease.run_once()
            stack.push_async_callback(self._stop_work)
            self.switch_to(first)
            yield

    @property
    def _has_attempts(self) -> bool:
        return any(each.has_attempts for each in self._replicas)

    def _stop_waiting(self) -> None:
        self._lasting.closing.set()
        self._lasting.waiters.wake_all()

    def _lasting_jobs(self) -> list[Job]:
        seconds = self.current.config.server.lease_seconds / RENEWALS_PER_LEASE
        return [
            Job("the lease", self._lasting.lease.run_once, seconds),
            Job("postponing", self._postpone, seconds),
            Job("taking calls", self._lasting.disk.run_once, disk_check.INTERVAL_SECONDS),
        ]

    async def _postpone(self) -> None:
        for each in list(self._replicas):
            await each.dispatcher.postpone()

    def _run_only(self, jobs: Collection[Job]) -> list[asyncio.Task[None]]:
        """One that runs already is not interrupted. Returns those that were told to stop."""
        stopping = [self._jobs.pop(job) for job in list(self._jobs) if job not in jobs]
        for task in stopping:
            task.cancel()
        for job in jobs:
            if job not in self._jobs:
                self._jobs[job] = asyncio.create_task(repeat(*job))
        return stopping

    async def _retire(self, replica: Replica, jobs: Collection[asyncio.Task[None]]) -> None:
        if jobs:
            await asyncio.wait(jobs)
        while replica.parts:
            await asyncio.sleep(_RETIRING_SECONDS)
            replica.parts.let_go()
        self._replicas.remove(replica)
        # Its parts refer to each other, so only a collection frees them, once this has returned.
        asyncio.get_running_loop().call_later(_RETIRING_SECONDS, heap.shrink)

    async def _stop_work(self) -> None:
        for task in self._retiring:
            task.cancel()
        await asyncio.wait([*self._retiring, *self._run_only(())])
        for each in self._replicas:
            await each.recalls.close()
            await each.recoverer.close()
            await each.dispatcher.close()

    def _let_go_of_all(self) -> None:
        for each in self._replicas:
            each.parts.let_go(also_in_use=True)


@asynccontextmanager
async def start(config: Config, endpoint: Endpoint) -> AsyncIterator[Process]:
    database = Database(endpoint, 1)
    try:
        async with database.transaction() as tx:
            name = config.server.name or await authority.gateway_name(tx)
            secret = await key_secrets.in_use(tx, config.receipts)
    finally:
        await database.close()
    process = Process(Lasting(config, endpoint, name, secret))
    async with process.running(config):
        yield process
