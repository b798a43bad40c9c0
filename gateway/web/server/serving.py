"""What one process serves on its ports, and its own steps of a reload."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.config.settings import Config
from gateway.replica.gauges import Gauges
from gateway.replica.process import Process
from gateway.replica.replica import Replica
from gateway.telemetry import tracing
from gateway.web import app
from gateway.web.server import protocol
from gateway.web.server.config_file import Version
from gateway.web.server.listeners import Listener

# Longer than the idle timeout of common load balancers, which should be the side that closes.
_KEEPALIVE_SECONDS = 75
_BACKLOG = 4096
_ACCEPTS_IN_A_TURN = 32
_LAST_ANSWERS_SECONDS = 2


class PortServer(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # libuv accepts one connection for each descriptor in a turn of its loop. A busy loop turns
        # slowly, so the callers of a replica that has died would queue here for seconds.
        copies = [each.dup() for each in sockets or () for _ in range(_ACCEPTS_IN_A_TURN)]
        await super().startup(copies)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # ours come first: the socket stays open while the replica drains

    def close(self) -> None:
        """Free the port at once. Requests under way take as long as they need."""
        for each in self.servers:
            each.close()
        self.should_exit = True


@dataclass(slots=True)
class _Prepared:
    version: Version
    ports: Sequence[Listener]
    replica: Replica
    applications: dict[str | None, ASGIApp]  # by the tool whose port it is


class Serving:
    def __init__(
        self,
        process: Process,
        api: FastAPI,
        gauges: Gauges,
        secure: ssl.SSLContext | None,
        take_effect: Callable[[Config], None],
    ) -> None:
        self._process, self._api, self._gauges = process, api, gauges
        self._secure, self._take_effect = secure, take_effect
        self._protocol = protocol.limited_by(process.current.config.limits)
        self._prepared: _Prepared | None = None
        self._applications: dict[socket.socket, ASGIApp] = {}
        self._servers: dict[socket.socket, PortServer] = {}
        self._running: dict[asyncio.Task[None], PortServer] = {}  # those of closed ports too
        self.failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def start(self, version: Version, ports: Sequence[Listener]) -> None:
        await self._serve(self._build(version, ports, self._process.current))

    async def prepare(self, version: Version, ports: Sequence[Listener]) -> None:
        replica = await self._process.prepare(version.config)
        try:
            self._prepared = self._build(version, ports, replica)
        except BaseException:
            self._process.discard(replica)
            raise

    async def commit(self) -> None:
        prepared, self._prepared = self._prepared, None
        assert prepared is not None
        self._take_effect(prepared.version.config)
        self._process.switch_to(prepared.replica)
        await self._serve(prepared)

    async def abort(self) -> None:
        prepared, self._prepared = self._prepared, None
        if prepared is not None:
            self._process.discard(prepared.replica)

    async def stop(self) -> None:
        await self.abort()
        for server in self._running.values():
            server.should_exit = True
        if self._running:
            await asyncio.wait(self._running, timeout=_LAST_ANSWERS_SECONDS)
        for server in self._running.values():
            server.force_exit = True
            for request in server.server_state.tasks:
                request.cancel()
            for connection in list(server.server_state.connections):
                connection.transport.close()
        if self._running:
            await asyncio.wait(self._running, timeout=_LAST_ANSWERS_SECONDS)

    def _build(self, version: Version, ports: Sequence[Listener], replica: Replica) -> _Prepared:
        applications = {
            each.tool: app.build_for_tool(replica, each.tool)
            if each.tool
            else app.build(self._api, replica, self._gauges)
            for each in ports
        }
        for each in ports:
            each.listen(_BACKLOG)
        return _Prepared(version, ports, replica, applications)

    async def _serve(self, prepared: _Prepared) -> None:
        """Everything moves before its first wait, so no request meets half of each."""
        config = prepared.version.config
        self._protocol.limits, tracing.actions = config.limits, app.known_actions(config)
        self._gauges.follow(config, prepared.version.digest)
        self._applications = {e.socket: prepared.applications[e.tool] for e in prepared.ports}
        for closed in self._servers.keys() - self._applications.keys():
            self._servers.pop(closed).close()
        for opened in self._applications.keys() - self._servers.keys():
            server = self._servers[opened] = self._server(opened)
            self._running[task := asyncio.create_task(server.serve([opened]))] = server
            task.add_done_callback(self._note_the_end)
        while not (self.failed.done() or all(each.started for each in self._servers.values())):
            await asyncio.sleep(0.001)

    def _note_the_end(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()) and not self.failed.done():
            self.failed.set_exception(error)

    def _server(self, port: socket.socket) -> PortServer:
        async def application(scope: Scope, receive: Receive, send: Send) -> None:
            await self._applications.get(port, app.closed_port)(scope, receive, send)

        secure = self._secure
        return PortServer(
            uvicorn.Config(
                application,
                http=self._protocol,
                ws="none",
                lifespan="off",
                interface="asgi3",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEPALIVE_SECONDS,
                timeout_graceful_shutdown=None,  # `stop` has the limit, and `close` none
                reset_contextvars=True,  # or one call's ids could label the next on its connection
                ssl_context_factory=(lambda *_: secure) if secure else None,
            )
        )
