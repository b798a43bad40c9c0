"""Running a SQL tool's statement inside a transaction that the engine opens and commits."""

import logging
import re
from typing import Any

import msgspec
import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Loader, Transformer
from psycopg.types.string import TextLoader

from gateway.config.statement import Statement, statement
from gateway.config.tools import SqlTool
from gateway.model import exact_json, forms
from gateway.model.call import Call
from gateway.model.content import BodyKind
from gateway.model.fields import as_text
from gateway.model.messages import JSON_HEADERS, Answer
from gateway.model.outcomes import Outcome
from gateway.model.paths import READ_METHODS
from gateway.model.problems import Code, Problem, invalid
from gateway.model.states import Grounds, State
from gateway.store.connection import column_names, load
from gateway.store.database import Database, Endpoint, Transaction, translated

log = logging.getLogger(__name__)

# SQLSTATE classes in which the request is at fault: its data, a constraint, a view's check
# option, or a function's RAISE.
_REFUSALS = ("22", "23", "44", "P0")
_LIMIT = """
SELECT set_config('statement_timeout', $1, true), set_config('lock_timeout', '0', true),
       set_config('intervalstyle', 'iso_8601', true)
"""
# A deferred check would otherwise run at the commit, and wait under the authority lock.
_FINISH = "SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL statement_timeout = 0"

_encode = msgspec.json.Encoder(enc_hook=str).encode


class StatementFailed(Exception):
    """Leaving the transaction with this rolls it back."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class _Verbatim(Loader):
    """Numbers and JSON go into the answer as PostgreSQL wrote them, with no digit lost."""

    def load(self, data: Buffer) -> object:
        text = bytes(data)
        return text.decode() if text in (b"NaN", b"Infinity", b"-Infinity") else msgspec.Raw(text)


class _Time(Loader):
    """ISO 8601, from PostgreSQL's text: Python's types have no infinity and no months."""

    def load(self, data: Buffer) -> str:
        text = re.sub(r"(?<=\d) (?=\d)", "T", bytes(data).decode())
        return re.sub(r"(:[\d.]+[+-]\d\d)$", r"\1:00", text)


class SqlCarrier:
    def __init__(self, name: str, tool: SqlTool, endpoint: Endpoint) -> None:
        longest = max(terms.timeout_seconds for terms in tool.terms.values())
        deadline_seconds = endpoint.deadline_seconds + longest
        self.database = Database(endpoint.of_sql_tools, tool.connections, deadline_seconds)
        self._name, self._tool = name, tool
        adapters = AdaptersMap(psycopg.adapters)
        for exact in ("numeric", "float4", "float8", "json", "jsonb"):
            adapters.register_loader(exact, _Verbatim)
        for timely in ("date", "time", "timetz", "timestamp", "timestamptz", "interval"):
            adapters.register_loader(timely, _Time)
        for kind in ("int4", "int8", "num", "date", "ts", "tstz"):
            adapters.register_loader(f"{kind}range", TextLoader)
            adapters.register_loader(f"{kind}multirange", TextLoader)
        self._values = Transformer(adapters)

    async def close(self) -> None:
        await self.database.close()

    async def execute(self, tx: Transaction, call: Call, timeout_seconds: float) -> Answer:
        try:
            sql, values = bind(self._tool, call)
        except Problem as problem:  # the configuration has changed since the call was stored
            outcome = Outcome(State.RELEASED, Grounds.ROLLED_BACK, note=problem.detail)
            raise StatementFailed(outcome) from None
        try:
            await tx.rows(_LIMIT, str(max(1, round(timeout_seconds * 1000))))
            # Unprepared, so that a change to the application's tables cannot break a cached plan.
            result = await tx.connection.execute(sql.text, values, prepare=False)
            names, rows = column_names(result), load(result, self._values)
            await tx.connection.script(_FINISH)
        except psycopg.Error as error:
            raise StatementFailed(self._outcome(error)) from None
        if len(set(names)) < len(names):
            note = "The statement was rolled back: two of its columns have one name. Use AS."
            raise StatementFailed(Outcome(State.RELEASED, Grounds.ROLLED_BACK, note=note))
        body = _encode({"rows": [dict(zip(names, row, strict=True)) for row in rows]})
        return Answer(200, JSON_HEADERS, body)

    async def execute_read_only(self, tx: Transaction, call: Call, seconds: float) -> Answer:
        """For a read that is recorded, in a transaction that goes on to write."""
        await tx.connection.script("SAVEPOINT read; SET TRANSACTION READ ONLY")
        answer = await self.execute(tx, call, seconds)
        await tx.connection.script("ROLLBACK TO read")
        return answer

    async def read(self, call: Call) -> Answer:
        try:
            async with self.database.transaction(by_index=False) as tx:
                await tx.rows("SET TRANSACTION READ ONLY")
                return await self.execute(tx, call, call.terms.timeout_seconds)
        except StatementFailed as failure:
            if failure.outcome.answer is None:
                raise Problem(Code.UNAVAILABLE, failure.outcome.note) from None
            return failure.outcome.answer

    def _outcome(self, error: psycopg.Error) -> Outcome:
        sqlstate = error.sqlstate or ""
        facts = {"sqlstate": error.sqlstate}
        if sqlstate.startswith(_REFUSALS):
            refusal = {
                "code": sqlstate,
                "constraint": error.diag.constraint_name,
                "message": error.diag.message_primary,
            }
            answer = Answer(422, JSON_HEADERS, _encode({"error": refusal}))
            return Outcome(State.FAILED, Grounds.ROLLED_BACK, answer, facts=facts)
        log.warning("tool %s rolled back: %r", self._name, str(translated(error)))
        note = f"The statement was rolled back: {error.diag.message_primary or 'no connection'}."
        return Outcome(State.RELEASED, Grounds.ROLLED_BACK, note=note, facts=facts)


def bind(tool: SqlTool, call: Call) -> tuple[Statement, list[str | None]]:
    """Values travel as untyped text, so PostgreSQL refuses 10.5 for an integer, never rounds it."""
    operation = tool.operations.get(call.operation or "")
    if operation is None:
        offered = ", ".join(each.match for each in tool.operations.values())
        raise Problem(Code.NOT_FOUND, f"The tool {call.tool} offers only: {offered}.")
    sql, content = statement(operation.sql), call.content
    from_query = call.request.method in READ_METHODS
    given = content.query if from_query else content.body
    values = (given if isinstance(given, dict) else {}) | content.path
    if missing := sorted(set(sql.parameters) - values.keys()):
        where = "the query" if from_query else "the JSON body"
        unread = not from_query and content.kind is BodyKind.BYTES
        hint = " Send it with Content-Type: application/json." if unread else ""
        raise invalid(f"{call.action} needs {', '.join(missing)} in {where}.{hint}")
    for name in sql.parameters:
        from_json = content.kind is BodyKind.JSON and not from_query and name not in content.path
        if not from_json and not _is_text(values[name]):
            raise invalid(f"The value of {name} is a file, or is not UTF-8. Send it as UTF-8 text.")
    return sql, [_text(name, values[name]) for name in sql.parameters]


def _is_text(value: Any) -> bool:
    """Of a form's field. A file is summed up with its size, and nothing else there is a number."""
    if isinstance(value, dict | list):
        return all(map(_is_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and forms.is_text(value)


def _text(name: str, value: Any) -> str | None:
    text = (
        exact_json.canonical(value).decode() if isinstance(value, dict | list) else as_text(value)
    )
    if text is not None and "\0" in text:
        raise invalid(f"The value of {name} holds a NUL character, which PostgreSQL cannot store.")
    return text
