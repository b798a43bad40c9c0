"""Several statements in one round trip, by libpq's pipeline mode.

psycopg's own pipeline sends each statement by itself, and it is the sends that cost.
"""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import psycopg
from psycopg.pq import ConnStatus, ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult

from gateway.store.byte_array import ByteArray

# A statement and its parameters. Bytes are text in UTF-8.
Step = tuple[str, Sequence[bytes | ByteArray | None]]

COMMIT: Step = ("COMMIT", ())


class Connection(psycopg.AsyncConnection[tuple[Any, ...]]):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._known: set[bytes] = set()  # the statements that `exchange` has prepared

    async def exchange(self, steps: Sequence[Step]) -> list[bytes | None]:
        """Each step's first value, in binary form. After an error, no later step has run."""
        try:
            names = self._send(steps)
            results = await _results(self.pgconn)
            self.pgconn.exit_pipeline_mode()
        except BaseException:
            self.pgconn.finish()  # nobody knows how far it got
            raise
        values = []
        for name, result in zip(names, results, strict=False):
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            if name is None:
                values.append(result.get_value(0, 0) if result.ntuples else None)
            else:
                self._known.add(name)
        return values

    async def rollback(self) -> None:
        await super().rollback()
        # psycopg may have dropped every prepared statement with that, ours included.
        if self._known:
            await self.execute("DEALLOCATE ALL", prepare=False)
            self._known.clear()

    def _send(self, steps: Sequence[Step]) -> list[bytes | None]:
        """For each result to come, the name that it prepares, or None where it runs a step."""
        link, names = self.pgconn, list[bytes | None]()
        link.enter_pipeline_mode()
        for query, given in steps:
            values = [each.dump() if isinstance(each, ByteArray) else each for each in given]
            formats = [Format(isinstance(each, ByteArray)) for each in given]
            # A commit has no plan to keep.
            if self.prepare_threshold is None or query is COMMIT[0]:
                link.send_query_params(query.encode(), values, None, formats, Format.BINARY)
            else:
                name = _name(query)
                if name not in self._known:
                    link.send_prepare(name, query.encode())
                    names.append(name)
                link.send_query_prepared(name, values, formats, Format.BINARY)
            names.append(None)
        link.pipeline_sync()
        return names


@cache
def _name(query: str) -> bytes:
    """By its text, so that no pooler can make one name stand for two statements."""
    return b"gateway_" + hashlib.sha256(query.encode()).hexdigest()[:24].encode()


async def _results(link: PGconn) -> list[PGresult]:
    loop, results = asyncio.get_running_loop(), list[PGresult]()
    while link.flush():
        await _ready(link.socket, loop.add_writer, loop.remove_writer)
    while True:
        while link.is_busy():
            await _ready(link.socket, loop.add_reader, loop.remove_reader)
            link.consume_input()
        result = link.get_result()
        if link.status == ConnStatus.BAD:
            raise psycopg.OperationalError(link.get_error_message())
        if result is not None:  # None only parts one statement's result from the next
            if result.status == ExecStatus.PIPELINE_SYNC:
                return results
            results.append(result)


async def _ready(socket: int, watch: Callable[..., object], stop: Callable[[int], object]) -> None:
    ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def wake() -> None:
        if not ready.done():
            ready.set_result(None)

    watch(socket, wake)
    try:
        await ready
    finally:
        stop(socket)
