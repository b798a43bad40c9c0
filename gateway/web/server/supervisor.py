"""`serve --workers`: a parent that forks replicas onto one port, and keeps them running.

Each worker has a socket pair with the parent. The worker writes to it once it listens, and the
parent once for each signal that it gets. Either learns of the other's death when it closes.
The steps of a reload go through a pipe of their own, so that a stop never waits behind one.
"""

import asyncio
import logging
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe

from gateway.config.settings import Config
from gateway.engine import heap
from gateway.model.errors import GatewayError
from gateway.telemetry import metrics
from gateway.web.server.reload import WATCH_SECONDS, Reloader
from gateway.web.server.worker_reloads import WorkerPipe, Workers

log = logging.getLogger(__name__)

SIGNALS = (signal.SIGTERM, signal.SIGINT)
# A worker that cannot start, as while the database is away, is tried again ever more slowly.
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.1, 5.0
_SIGNAL_SECONDS = 0.05  # between looks for a signal to stop, during a reload


@dataclass(slots=True)
class _Worker:
    number: int  # from 1, and its row of the metrics
    pid: int = 0
    link: socket.socket | None = None  # None while it is down
    reloads: WorkerPipe | None = None
    has_served: bool = False
    start_at: float = 0
    pause_seconds: float = _FIRST_PAUSE_SECONDS


class Supervisor:
    """`work` runs in each worker, and is given its link and its pipe.

    This process must have no threads when it forks. Those of a reload end with it.
    """

    def __init__(
        self,
        count: int,
        work: Callable[[socket.socket, Connection], None],
        announce: Callable[[], None],
        reloader: Reloader,
        take_effect: Callable[[Config], None],
    ) -> None:
        self._workers = [_Worker(number) for number in range(1, count + 1)]
        self._work, self._announce = work, announce
        self._reloader, self._take_effect = reloader, take_effect
        self._signals, self._alarm = socket.socketpair()
        self._announced = self._signalled = self._stopping = False
        self._fault: str | None = None

    def run(self) -> None:
        self._alarm.setblocking(False)
        signal.set_wakeup_fd(self._alarm.fileno())
        for number in SIGNALS:
            signal.signal(number, self._note_signal)
        while not self._stopping or any(worker.link for worker in self._workers):
            self._run_once()
        if self._fault:
            raise GatewayError(self._fault)

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

    def _run_once(self) -> None:
        if self._announced and not (self._signalled or self._stopping) and self._reloader.is_due():
            asyncio.run(self._reload())
            heap.shrink()
        down = [] if self._stopping else [each for each in self._workers if each.link is None]
        for worker in down:
            if worker.start_at <= time.monotonic():
                self._fork(worker)
        links = {worker.link: worker for worker in self._workers if worker.link}
        waits = [max(each.start_at - time.monotonic(), 0) for each in down if each.link is None]
        readable, _, _ = select.select(
            [self._signals, *links], [], [], min([*waits, WATCH_SECONDS])
        )
        if self._signals in readable and self._signals.recv(1)[0] in SIGNALS:
            self._tell_all_to_stop()
        for link in links.keys() & readable:
            self._hear(links[link], link)

    async def _reload(self) -> None:
        workers = Workers([e.reloads for e in self._workers if e.reloads], self._take_effect)
        reloading = asyncio.create_task(self._reloader.run_once(workers))
        while not reloading.done():
            if self._signalled:
                return  # which cancels it
            await asyncio.wait([reloading], timeout=_SIGNAL_SECONDS)
        reloading.result()

    def _tell_all_to_stop(self) -> None:
        self._stopping = True
        for worker in self._workers:
            if worker.link is not None:
                with suppress(OSError):
                    worker.link.send(b"!")

    def _hear(self, worker: _Worker, link: socket.socket) -> None:
        with suppress(ConnectionError):
            if link.recv(1):
                worker.has_served, worker.pause_seconds = True, _FIRST_PAUSE_SECONDS
                if not self._announced and all(each.has_served for each in self._workers):
                    self._announced = True
                    self._announce()
                return
        _disconnect(worker)
        status = os.waitstatus_to_exitcode(os.waitpid(worker.pid, 0)[1])
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        ended = f"worker {worker.number} (process {worker.pid}) {how}"
        if self._stopping:
            if status:
                self._fault = self._fault or f"The {ended}."
        elif not worker.has_served:
            self._fault = f"The {ended} before it could serve. The log has the cause."
            self._tell_all_to_stop()
        else:
            log.warning("%s, and is started again", ended)
            metrics.RESTARTS.add()
            worker.start_at = time.monotonic() + worker.pause_seconds
            worker.pause_seconds = min(worker.pause_seconds * 2, _MAX_PAUSE_SECONDS)

    def _fork(self, worker: _Worker) -> None:
        worker.link, theirs = socket.socketpair()
        our_pipe, their_pipe = Pipe()
        worker.reloads = WorkerPipe(worker.number, our_pipe)
        # Held back until the worker has let go of the alarm, or its signal would count as ours.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        worker.pid = os.fork()
        if worker.pid == 0:
            status = 1
            try:
                self._become(worker, theirs, their_pipe)
                status = 0
            except GatewayError as error:
                log.error("worker %d cannot serve: %s", worker.number, error)
            except Exception:
                log.exception("worker %d failed", worker.number)
            finally:
                with suppress(OSError):
                    sys.stdout.flush()
                os._exit(status)  # what the parent has opened is the parent's to close
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        theirs.close()
        their_pipe.close()

    def _become(self, worker: _Worker, link: socket.socket, pipe: Connection) -> None:
        signal.set_wakeup_fd(-1)
        self._signals.close()
        self._alarm.close()
        for each in self._workers:
            _disconnect(each)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        metrics.count_in(worker.number)
        self._work(link, pipe)


def _disconnect(worker: _Worker) -> None:
    if worker.link is not None and worker.reloads is not None:
        worker.link.close()
        worker.reloads.connection.close()
    worker.link = worker.reloads = None
