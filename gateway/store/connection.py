"""One connection, and how a statement travels on it. Raises psycopg's errors.

psycopg connects and converts values, and its `pq` module sends. A cursor would cost three times
as much for each statement, and would ask the server to cancel a COMMIT whose task is cancelled.
Here an interrupted statement leaves the connection busy, and so it is closed. The server may
go on with it until its lock or statement timeout.
"""

import asyncio
import hashlib
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import Diagnostic, error_from_result
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

# Searches are composed from their filters, so their number has no small bound.
_MAX_PREPARED = 200


class Connection:
    def __init__(self, driver: psycopg.AsyncConnection[tuple[Any, ...]], prepare: bool) -> None:
        self.driver = driver
        self._libpq, self._values = driver.pgconn, Transformer(driver)
        self._max_prepared = _MAX_PREPARED if prepare else 0
        self._prepared: dict[tuple[str, tuple[int, ...]], bytes] = {}
        # A copy, since libpq may close its own descriptor while the loop still watches it.
        self._socket = socket.socket(fileno=os.dup(driver.fileno()))
        self._watcher: asyncio.AbstractEventLoop | None = None
        self._ready: asyncio.Future[None] | None = None
        self._warnings = warnings = list[str]()

        def note(notice: Diagnostic) -> None:
            if notice.severity_nonlocalized == "WARNING":
                warnings[:] = [notice.message_primary or ""]

        driver.add_notice_handler(note)

    async def script(self, text: str) -> PGresult:
        """Several statements in one message. The result is the last one's."""
        self._libpq.send_query(text.encode())
        return await self._result()

    async def execute(
        self, query: str, parameters: Sequence[Any], *, prepare: bool = True, binary: bool = False
    ) -> PGresult:
        values = self._values.dump_sequence(parameters, [PyFormat.AUTO] * len(parameters))
        types, formats = self._values.types or (), self._values.formats
        name = self._prepared.get((query, types))
        if name is None and prepare and len(self._prepared) < self._max_prepared:
            # By its text, so that a pooler which mixes sessions up cannot run another in its place.
            digest = hashlib.sha256(repr((query, types)).encode()).hexdigest()
            name = f"gateway_{digest[:32]}".encode()
            self._libpq.send_prepare(name, query.encode(), types)
            await self._result()
            self._prepared[query, types] = name
        if name is None:
            self._libpq.send_query_params(query.encode(), values, types, formats, binary)
        else:
            self._libpq.send_query_prepared(name, values, formats, binary)
        return await self._result()

    def rows(self, result: PGresult) -> list[tuple[Any, ...]]:
        return load(result, self._values)

    async def commit(self) -> str | None:
        """The server's warning, if it gave one."""
        self._warnings.clear()
        if (await self.script("COMMIT")).command_status != b"COMMIT":
            return "the server rolled back, after an error"
        return self._warnings[0] if self._warnings else None

    async def reset(self) -> bool:
        """Roll back what is open. False where the connection cannot be used again."""
        status = self._libpq.transaction_status
        if status == TransactionStatus.INERROR and self._prepared:
            # The fault may be a prepared statement's, as after a migration.
            self._prepared.clear()
            await self.script("ROLLBACK; DEALLOCATE ALL")
        elif status in (TransactionStatus.INERROR, TransactionStatus.INTRANS):
            await self.script("ROLLBACK")
        self._unwatch()
        return self._libpq.transaction_status == TransactionStatus.IDLE

    def cut(self) -> None:
        """End it from our side, also in the middle of a statement."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        self._unwatch()
        self._socket.close()
        await self.driver.close()

    async def _result(self) -> PGresult:
        libpq, last = self._libpq, None
        try:
            while libpq.flush():
                await self._read_more(or_write=True)
            while True:
                while libpq.is_busy():
                    await self._read_more()
                if (result := libpq.get_result()) is None:
                    break
                if last is None or last.status != ExecStatus.FATAL_ERROR:
                    last = result
        except psycopg.OperationalError:
            # A server that ends the session says why first.
            if last is None or last.status != ExecStatus.FATAL_ERROR:
                raise
        assert last is not None
        if last.status == ExecStatus.FATAL_ERROR:
            raise error_from_result(last)
        return last

    async def _read_more(self, or_write: bool = False) -> None:
        # The watch outlasts a statement, since beginning and ending one takes five system calls.
        if (loop := self._watcher) is None:
            loop = self._watcher = asyncio.get_running_loop()
            loop.add_reader(self._socket.fileno(), self._wake)
        self._ready = loop.create_future()
        if or_write:
            loop.add_writer(self._socket.fileno(), self._wake)
        try:
            await self._ready
        finally:
            self._ready = None
            if or_write:
                loop.remove_writer(self._socket.fileno())
        self._libpq.consume_input()

    def _wake(self) -> None:
        if self._ready is None:
            self._unwatch()  # or what the server says between statements would spin the loop
        elif not self._ready.done():
            self._ready.set_result(None)

    def _unwatch(self) -> None:
        if self._watcher is not None:
            self._watcher.remove_reader(self._socket.fileno())
            self._watcher = None


def load(result: PGresult, values: psycopg.abc.Transformer) -> list[tuple[Any, ...]]:
    values.set_pgresult(result)
    try:
        return values.load_rows(0, result.ntuples, tuple) if result.nfields else []
    finally:
        values.set_pgresult(None)  # or an idle connection would hold a large body


def column_names(result: PGresult) -> list[str]:
    return [(result.fname(column) or b"").decode() for column in range(result.nfields)]
