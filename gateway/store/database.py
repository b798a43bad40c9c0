"""Connections and transactions. Driver errors are translated here and go no further.

Every setting is local to its transaction, so the same code is right behind a transaction pooler.
"""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from sqlalchemy import ClauseElement
from sqlalchemy.dialects.postgresql.base import PGDialect

from gateway.model.errors import GatewayError

log = logging.getLogger(__name__)

Connection = psycopg.AsyncConnection[tuple[Any, ...]]

# Advisory locks are shared with any application in the database: "EffectGw" in ASCII.
AUTHORITY_LOCK = 0x4566666563744777
# A frozen client is evicted after this. It exceeds the longest that a policy may take.
IDLE_SECONDS = 10
# A row that stays locked for longer fails its batch, whose members then go on one by one.
ROW_LOCK_SECONDS = 0.25

_POLICY_SECONDS = 5

# Defaults under the URL's own. A peer that vanishes is noticed in about ten seconds.
_CONNECT = {
    "target_session_attrs": "primary",
    "connect_timeout": 5,
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
    "client_encoding": "utf8",
    "fallback_application_name": "effect-gateway",
}
# A plan cached while the tables were small must still use the indexes when they are large.
_BY_INDEX = {"enable_seqscan": "off", "enable_bitmapscan": "off", "jit": "off"}
_DIALECT = PGDialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]


class StoreError(GatewayError):
    """The transaction did not commit, unless this is a `CommitUnknown`."""


class DatabaseAway(StoreError):
    pass


class CommitUnknown(DatabaseAway):
    """The transaction may have committed."""


class StatementRefused(StoreError):
    """The fault may lie with one member of a batch."""


class Contended(StatementRefused):
    """A lock was not granted in time."""


class Lock(Enum):
    """The authority lock: shared to decide, exclusive to change what decisions rest on."""

    SHARED = f"SELECT pg_advisory_xact_lock_shared({AUTHORITY_LOCK});"
    EXCLUSIVE = f"SELECT pg_advisory_xact_lock({AUTHORITY_LOCK});"


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str
    timeout_seconds: float = 10
    prepare: bool = True
    revive: Callable[[], None] | None = None  # restarts an embedded server
    tools_url: str | None = None
    confined: bool = False  # it logs in as the SQL tools' role

    @property
    def of_sql_tools(self) -> "Endpoint":
        return replace(self, url=self.tools_url, confined=True) if self.tools_url else self

    @property
    def deadline_seconds(self) -> float:
        """Longer than a deciding transaction takes: the wait for the lock, policy, and work."""
        return 2 * self.timeout_seconds + _POLICY_SECONDS

    def __repr__(self) -> str:
        return "Endpoint(...)"  # the URL may hold a password

    def parameters(self) -> dict[str, Any]:
        try:
            given = conninfo_to_dict(self.url.replace("postgresql+psycopg:", "postgresql:", 1))
        except psycopg.ProgrammingError:
            key = "sql_tools_database_url" if self.confined else "database_url"
            raise GatewayError(
                f"server.{key} is malformed. Write postgresql://user:password@host/name, "
                "with special characters in the password percent-encoded."
            ) from None
        return _CONNECT | given


class Transaction:
    def __init__(self, connection: Connection, lock_seconds: float, confined: bool = False) -> None:
        self.cursor = psycopg.AsyncRawCursor(connection)
        self.now: datetime  # the database's clock, read after any lock was granted
        self.confined = confined
        self.after_commit: list[Callable[[], None]] = []
        self._lock_seconds = lock_seconds

    async def rows(
        self, query: str, *parameters: Any, binary: bool = False
    ) -> list[tuple[Any, ...]]:
        await self.cursor.execute(query, parameters, binary=binary)
        result = self.cursor.pgresult
        return await self.cursor.fetchall() if result is not None and result.nfields else []

    async def value(self, query: str, *parameters: Any) -> Any:
        return (await self.rows(query, *parameters))[0][0]

    async def run(self, statement: ClauseElement) -> list[dict[str, Any]]:
        """Run an ordinary query, built with SQLAlchemy Core."""
        compiled: Any = statement.compile(
            dialect=_DIALECT, compile_kwargs={"render_postcompile": True}
        )
        values = compiled.params
        parameters: Sequence[Any] = [values[name] for name in compiled.positiontup]
        await self.cursor.execute(compiled.string, parameters, prepare=False)
        if self.cursor.description is None:
            return []
        names = [column.name for column in self.cursor.description]
        return [dict(zip(names, row, strict=True)) for row in await self.cursor.fetchall()]

    async def lock(self, lock: Lock) -> None:
        """Take the authority lock late, once a SQL tool's own statement has run."""
        await self._script(_planning() + _locking(lock, self._lock_seconds))

    async def _script(self, script: str) -> None:
        await self.cursor.execute(script, prepare=False)
        await self.cursor.set_result(-1)
        self.now = (await self.cursor.fetchall())[0][0]


class Database:
    """A pool that connects on demand, so that it fails at once and recovers at once."""

    def __init__(
        self, endpoint: Endpoint, size: int, deadline_seconds: float | None = None
    ) -> None:
        self._deadline_seconds = deadline_seconds
        self._watchdogs: dict[Connection, asyncio.TimerHandle] = {}
        self.label = "effect-gateway"  # names our transactions, so that they can be ended
        self.endpoint = endpoint
        self._parameters = endpoint.parameters()
        self._slots = asyncio.Semaphore(size)
        self._idle: list[Connection] = []

    @asynccontextmanager
    async def transaction(
        self,
        lock: Lock | None = None,
        *,
        lock_seconds: float | None = None,
        by_index: bool = True,
        planned_once: bool = False,
    ) -> AsyncIterator[Transaction]:
        """Commit when the block ends; roll back if it raises.

        `planned_once` suits only statements whose best plan is the same for any parameters.
        """
        patience = lock_seconds or self.endpoint.timeout_seconds
        script = _beginning(self.label, by_index, planned_once, lock, patience)
        await self._take_slot()
        connection = None
        try:
            connection, transaction = await self._begin(script, patience)
            yield transaction
            await _commit(transaction)
            for tell in transaction.after_commit:
                tell()
        except psycopg.Error as error:
            raise translated(error) from error
        finally:
            try:
                if connection is not None:
                    await self._put_back(connection)
            finally:
                self._slots.release()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def _take_slot(self) -> None:
        if not self._slots.locked():
            await self._slots.acquire()
            return
        try:
            async with asyncio.timeout(self.endpoint.timeout_seconds):
                await self._slots.acquire()
        except TimeoutError:
            raise DatabaseAway("No database connection came free in time.") from None

    async def _begin(self, script: str, patience: float) -> tuple[Connection, Transaction]:
        while True:
            reused = bool(self._idle)
            connection = self._idle.pop() if reused else await self._connect()
            transaction = Transaction(connection, patience, self.endpoint.confined)
            if self._deadline_seconds is not None:
                loop = asyncio.get_running_loop()
                self._watchdogs[connection] = loop.call_later(
                    self._deadline_seconds, _cut, connection
                )
            try:
                await transaction._script(script)
            except BaseException as error:
                # An idle connection may have died with its server. Nothing was done on it yet.
                stale = reused and connection.broken and isinstance(error, psycopg.Error)
                self._unwatch(connection)
                await connection.close()
                if not stale:
                    raise
            else:
                return connection, transaction

    async def _connect(self) -> Connection:
        if self.endpoint.revive is not None:
            try:
                await asyncio.to_thread(self.endpoint.revive)
            except GatewayError as error:
                raise DatabaseAway(str(error)) from error
        return await psycopg.AsyncConnection.connect(
            autocommit=True,
            prepare_threshold=0 if self.endpoint.prepare else None,
            **self._parameters,
        )

    async def _put_back(self, connection: Connection) -> None:
        usable = False
        try:
            if connection.pgconn.transaction_status in (
                TransactionStatus.INTRANS,
                TransactionStatus.INERROR,
            ):
                await connection.rollback()
            usable = connection.pgconn.transaction_status == TransactionStatus.IDLE
        except psycopg.Error as error:
            log.debug("dropping a connection that could not roll back: %s", error)
        finally:
            self._unwatch(connection)
            if usable:
                self._idle.append(connection)
            else:
                await connection.close()

    def _unwatch(self, connection: Connection) -> None:
        if watchdog := self._watchdogs.pop(connection, None):
            watchdog.cancel()


def _cut(connection: Connection) -> None:
    """End a stalled transaction from our side. A cancel could make a commit report success."""
    log.warning("cutting a connection to the database that has stopped answering")
    with (
        suppress(OSError, psycopg.Error),
        socket.socket(fileno=os.dup(connection.fileno())) as copy,
    ):
        copy.shutdown(socket.SHUT_RDWR)


def translated(error: psycopg.Error) -> StoreError:
    # Only the primary message: the detail can quote a row.
    message = error.diag.message_primary or " ".join(str(error).split())
    state = error.sqlstate or ""
    if state in ("55P03", "40P01", "40001"):
        return Contended(f"The database is busy: {message}.")
    standby = state in ("0A000", "25006")
    if standby or state[:2] in ("08", "25", "28", "53", "57", "58"):
        return DatabaseAway(f"The database is not available: {message}.")
    if not state and isinstance(error, psycopg.OperationalError | psycopg.InterfaceError):
        return DatabaseAway(f"The database is not available: {message}")
    return StatementRefused(f"The database refused a statement: {message}.")


async def _commit(transaction: Transaction) -> None:
    warnings: list[str] = []

    def note(notice: psycopg.errors.Diagnostic) -> None:
        if notice.severity_nonlocalized == "WARNING":
            warnings.append(notice.message_primary or "")

    connection = transaction.cursor.connection
    connection.add_notice_handler(note)
    try:
        await connection.commit()
    except psycopg.Error as error:
        raise CommitUnknown(f"A commit has no known outcome. {translated(error)}") from error
    finally:
        connection.remove_notice_handler(note)
    # A commit cancelled while it waits for a standby reports success, with only a warning.
    if warnings:
        raise CommitUnknown(f"A commit may not be durable: {warnings[0]}.")


@lru_cache(maxsize=256)
def _beginning(
    label: str, by_index: bool, planned_once: bool, lock: Lock | None, lock_seconds: float
) -> str:
    """One message, one round trip. Each statement in it still takes its own snapshot."""
    durable = (
        "CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' "
        "ELSE 'on' END"
    )
    return (
        # READ WRITE fails on a standby, also one that a pooler has switched us to.
        "BEGIN ISOLATION LEVEL READ COMMITTED, READ WRITE;"
        f"SELECT {_local('application_name', label)}, "
        f"{_local('idle_in_transaction_session_timeout', f'{IDLE_SECONDS}s')}, "
        f"set_config('synchronous_commit', {durable}, true);"
        + _planning() * by_index
        + "SET LOCAL plan_cache_mode = force_generic_plan;" * planned_once
        + _locking(lock, lock_seconds)
    )


def _planning() -> str:
    return f"SELECT {', '.join(_local(name, value) for name, value in _BY_INDEX.items())};"


def _locking(lock: Lock | None, lock_seconds: float) -> str:
    waiting = f"SET LOCAL lock_timeout = {round(lock_seconds * 1000)};{lock.value}" if lock else ""
    row_wait = _local("lock_timeout", str(round(ROW_LOCK_SECONDS * 1000)))
    return f"{waiting}SELECT clock_timestamp(), {row_wait}"


def _local(name: str, value: str) -> str:
    return f"set_config('{name}', '{value}', true)"
