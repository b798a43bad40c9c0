"""One connection, and how a statement travels on it. Raises psycopg's errors.

psycopg connects and converts values, and its `pq` module sends. A cursor would cost three times
as much for each statement, and would ask the server to cancel a COMMIT whose task is cancelled.
Here an interrupted statement leaves the connection busy, and so it is closed. The server may
go on with it until its lock or statement timeout.
"""

import asyncio
import hashlib
from collections.abc import Sequence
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
        return self._libpq.transaction_status == TransactionStatus.IDLE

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
        loop, socket = asyncio.get_running_loop(), self._libpq.socket
        ready = loop.create_future()
        loop.add_reader(socket, _wake, ready)
        if or_write:
            loop.add_writer(socket, _wake, ready)
        try:
            await ready
        finally:
            loop.remove_reader(socket)
            if or_write:
                loop.remove_writer(socket)
        self._libpq.consume_input()


def load(result: PGresult, values: psycopg.abc.Transformer) -> list[tuple[Any, ...]]:
    values.set_pgresult(result)
    try:
        return values.load_rows(0, result.ntuples, tuple) if result.nfields else []
    finally:
        values.set_pgresult(None)  # or an idle connection would hold a large body


def column_names(result: PGresult) -> list[str]:
    return [(result.fname(column) or b"").decode() for column in range(result.nfields)]


def _wake(ready: asyncio.Future[None]) -> None:
    if not ready.done():
        ready.set_result(None)
