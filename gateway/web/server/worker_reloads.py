"""A reload's steps, on their way from the parent to its workers. Each order gets one reply."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

from gateway.config.settings import Config
from gateway.model.errors import GatewayError
from gateway.web.server import listeners
from gateway.web.server.config_file import ConfigFile, Version
from gateway.web.server.listeners import Listener
from gateway.web.server.reload import Replicas

# A worker that takes longer still finds the order, and obeys it when it can.
_REPLY_SECONDS = 5


@dataclass(frozen=True, slots=True)
class _Prepare:
    digest: str
    addresses: listeners.Addresses


_Order = _Prepare | Literal["commit", "abort"]


class WorkerPipe:
    """The parent's end. A worker that has ended agrees to all: its successor is forked later."""

    def __init__(self, number: int, connection: Connection) -> None:
        self.number, self.connection = number, connection
        self._replies_owed = 0

    def send(self, order: _Order) -> None:
        with suppress(ConnectionError):
            self.connection.send(order)
            self._replies_owed += 1

    async def last_reply(self) -> str | None:
        """Why it could not follow the last order, if so."""
        reply: str | None = None
        with suppress(EOFError, ConnectionError):
            while self._replies_owed:
                reply = await _receive(self.connection)
                self._replies_owed -= 1
            return reply
        return None


class Workers:
    """For one reload. `take_effect` is the parent's own share of it."""

    def __init__(self, pipes: Sequence[WorkerPipe], take_effect: Callable[[Config], None]) -> None:
        self._pipes, self._take_effect = pipes, take_effect
        self._version: Version | None = None

    async def prepare(self, version: Version, ports: Sequence[Listener]) -> None:
        for pipe in self._pipes:  # or orders would pile up behind one that hangs
            await pipe.last_reply()
        self._version = version
        for pipe in self._pipes:
            pipe.send(_Prepare(version.digest, [(each.tool, each.address) for each in ports]))
        for pipe in self._pipes:
            if why := await pipe.last_reply():
                raise GatewayError(f"Worker {pipe.number}: {why}")

    async def commit(self) -> None:
        assert self._version is not None
        self._take_effect(self._version.config)
        await self._conclude("commit")

    async def abort(self) -> None:
        if self._version is not None:
            await self._conclude("abort")

    async def _conclude(self, order: _Order) -> None:
        for pipe in self._pipes:
            pipe.send(order)
        with suppress(TimeoutError):
            async with asyncio.timeout(_REPLY_SECONDS):
                for pipe in self._pipes:
                    await pipe.last_reply()


async def obey(
    parent: Connection, file: ConfigFile, ports: Sequence[Listener], replica: Replicas
) -> None:
    """A worker's end, until the parent has gone."""
    prepared = ports
    with suppress(EOFError, ConnectionError):
        while True:
            order: _Order = await _receive(parent)
            why = None
            if isinstance(order, _Prepare):
                try:
                    version = await asyncio.to_thread(file.read)
                    if version.digest != order.digest:
                        raise GatewayError(f"{file.path} changed during the reload.")
                    prepared = listeners.shared(order.addresses, ports)
                    await replica.prepare(version, prepared)
                except Exception as error:
                    why = str(error) if isinstance(error, GatewayError) else repr(error)
            elif order == "commit":
                listeners.close(ports, but=prepared)
                ports = prepared
                await replica.commit()
            else:
                listeners.close(prepared, but=ports)
                prepared = ports
                await replica.abort()
            parent.send(why)


async def _receive(connection: Connection) -> Any:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection.fileno())
    return connection.recv()
