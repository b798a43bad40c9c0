"""Running replicas behind their sockets, until a signal drains them."""

import asyncio
import gc
import logging
import resource
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import uvloop

from gateway.config.settings import Config
from gateway.engine import heap
from gateway.replica import process
from gateway.replica.gauges import Gauges
from gateway.telemetry import logs, metrics, tracing
from gateway.web import app
from gateway.web.server import listeners, worker_reloads
from gateway.web.server.certificate import Certificate
from gateway.web.server.listeners import Listener
from gateway.web.server.reload import Reloader
from gateway.web.server.serving import Serving
from gateway.web.server.supervisor import SIGNALS, Supervisor

log = logging.getLogger(__name__)

_HANGUP_SECONDS = 0.1  # between looks at whether a reload is asked for


class _ShutdownSignals:
    """The first signal says to drain, and the second to stop at once.

    Ctrl-C reaches a worker twice, by itself and through its parent. So only the parent's count.
    """

    def __init__(self, parent: socket.socket | None) -> None:
        self.drain, self.stop = asyncio.Event(), asyncio.Event()
        self._left = iter((self.drain, self.stop))
        loop = asyncio.get_running_loop()
        for number in SIGNALS:
            loop.add_signal_handler(number, self.drain.set if parent else self._next)
        if parent is not None:
            loop.add_reader(parent.fileno(), self._hear, parent)

    def _next(self) -> None:
        next(self._left, self.stop).set()

    def _hear(self, parent: socket.socket) -> None:
        with suppress(ConnectionError):
            if parent.recv(1):
                return self._next()
        log.warning("the parent process has gone")
        asyncio.get_running_loop().remove_reader(parent.fileno())
        return self.drain.set()


def run(reloader: Reloader) -> None:
    """A worker is forked with whatever `reloader` has made active by then."""
    settings = reloader.version.config.server
    certificate = Certificate(settings) if settings.tls_cert_file else None
    secure = certificate.context if certificate else None
    metrics.allocate(reloader.version.config.tools, 1 + settings.workers)
    api = app.routes()  # before any fork, so that workers share its memory
    heap.tune()

    def take_effect(config: Config) -> None:
        """What a reload changes in every process, the parent too."""
        logs.configure(config.telemetry)
        metrics.add_tools(config.tools)
        if certificate is not None:
            certificate.follow(config.server)

    def announce() -> None:
        log.info("read %s: sha256 %s", reloader.file.path, reloader.version.digest)
        reloader.announce(reloader.ports)

    async def serve(
        ports: Sequence[Listener],
        follow_reloads: Callable[[Serving], Awaitable[None]],
        parent: socket.socket | None = None,
    ) -> None:
        orders, config = _ShutdownSignals(parent), reloader.version.config
        async with (
            process.start(config, reloader.endpoint) as running,
            aclosing(Gauges(reloader.endpoint)) as gauges,
        ):
            serving = Serving(running, api, gauges, secure, take_effect)
            _tune()
            await serving.start(reloader.version, ports)
            reloading = asyncio.ensure_future(follow_reloads(serving))
            await _first(serving.failed, reloading, asyncio.create_task(orders.drain.wait()))
            # A worker goes on replying, or its own drain would hold up the others' reload.
            if parent is None:
                reloading.cancel()
            log.info("draining; a second signal stops at once")
            await _first(*map(asyncio.ensure_future, (running.drain(), orders.stop.wait())))
            reloading.cancel()
            await running.give_up()
            await asyncio.wait([reloading])
            await serving.stop()
            for each in (serving.failed, reloading):
                if each.done() and not each.cancelled():
                    each.result()

    async def reload_alone(serving: Serving) -> None:
        announce()
        while True:
            if reloader.is_due():
                await reloader.run_once(serving)
            await asyncio.sleep(_HANGUP_SECONDS)

    def work(parent: socket.socket, reloads: Connection) -> None:
        async def obey(ports: Sequence[Listener], serving: Serving) -> None:
            with suppress(OSError):
                parent.send(b".")
            await worker_reloads.obey(reloads, reloader.file, ports, serving)
            await asyncio.Event().wait()  # the link tells of the parent's end

        own = listeners.of_a_worker(reloader.ports)
        with tracing.started():
            uvloop.run(serve(own, partial(obey, own), parent))

    if settings.workers == 1:
        with tracing.started():
            uvloop.run(serve(reloader.ports, reload_alone))
    else:
        heap.shrink()
        gc.freeze()  # a collection in a worker would copy every page that it shares
        Supervisor(settings.workers, work, announce, reloader, take_effect).run()
    log.info("stopped")


async def _first(*tasks: asyncio.Future[Any]) -> None:
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


def _tune() -> None:
    # Each waiting call holds two sockets.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536) if most > 0 else 65536, most))
    # Collecting what was made at start-up, over and over, triples the slowest answers.
    heap.shrink()
    gc.freeze()
    # A thread that parses a large body must hand the interpreter back promptly.
    sys.setswitchinterval(0.0005)
