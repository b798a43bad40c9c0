"""Running a SQL tool's statement inside a transaction that the engine opens and commits."""

import logging

import msgspec
import psycopg

from gateway.config.tools import SqlTool
from gateway.model.call import Call
from gateway.model.changes.outcomes import Outcome
from gateway.model.messages import JSON_HEADERS, Answer
from gateway.model.problems import Problem
from gateway.model.states import Grounds, State
from gateway.store.postgres.connection import CLEAN_SESSION, TooLong
from gateway.store.postgres.database import IDLE_SECONDS, Database, Transaction
from gateway.store.postgres.endpoint import Endpoint
from gateway.tools.sql_rows import FORMATS, OverLimit, Rows, Unanswerable

log = logging.getLogger(__name__)

# SQLSTATE classes in which the request is at fault: its data, a constraint, a view's check
# option, or a function's RAISE.
_REFUSALS = ("22", "23", "44", "P0")
_PROGRAM_LIMIT_EXCEEDED, _NO_DATA = "54000", "02000"
_MAX_CAUSE_CHARACTERS = 1000
_MAX_TRIGGER_ERROR_BYTES = 1024 * 1024

# Strings are read as config/statement.py read them.
_SETTINGS = FORMATS | {"standard_conforming_strings": "on", "lock_timeout": "0"}
_START = "".join(f"SET LOCAL {name} = '{value}';" for name, value in _SETTINGS.items())
# A deferred check would otherwise run at the commit, and wait under the authority lock.
_KEEP = "SET CONSTRAINTS ALL IMMEDIATE;"
# Not left to READ ONLY alone, which a statement can undo on PostgreSQL 15.
_UNDO = "ROLLBACK TO read;"
# Our own statements follow in this session. Any role may change its own password and settings,
# which would reach every later session; the locks show that it did.
_TAKE_BACK = f"""
{CLEAN_SESSION}
SET LOCAL application_name = '{{label}}';
SET LOCAL idle_in_transaction_session_timeout = '{IDLE_SECONDS}s';
SET LOCAL statement_timeout = 0;
SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock'
    AND relation IN ('pg_authid'::regclass, 'pg_db_role_setting'::regclass)
"""


class StatementFailed(Exception):
    """Leaving the transaction with this rolls it back."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class SqlSessions:
    def __init__(self, name: str, tool: SqlTool, endpoint: Endpoint) -> None:
        longest = max(terms.timeout_seconds for terms in tool.terms.values())
        deadline_seconds = endpoint.deadline_seconds + longest
        self.database = Database(endpoint.of_sql_tools, tool.connections, deadline_seconds)
        self._name, self._tool = name, tool

    async def close(self) -> None:
        await self.database.close()

    async def execute(self, tx: Transaction, call: Call, seconds: float) -> Answer:
        return await self._run(tx, call, seconds, "", _KEEP)

    async def execute_read_only(self, tx: Transaction, call: Call, seconds: float) -> Answer:
        """The transaction can go on to write, as that of a recorded read does."""
        return await self._run(
            tx, call, seconds, "SAVEPOINT read; SET TRANSACTION READ ONLY;", _UNDO
        )

    async def _run(
        self, tx: Transaction, call: Call, seconds: float, before: str, after: str
    ) -> Answer:
        connection, tool = tx.connection, self._tool
        timeout = f"SET LOCAL statement_timeout = {max(1, round(seconds * 1000))};"
        rows = Rows(tool.max_rows, tool.max_result_bytes)
        try:
            sql = tool.statement_for(call)
            values = sql.values(call)
            await connection.script(before + _START + timeout)
            await connection.stream_untrusted(sql.text, values, rows.add, tool.max_result_bytes)
            ending = after + _TAKE_BACK.format(label=self.database.label)
            locks = await connection.script(ending, _MAX_TRIGGER_ERROR_BYTES)
            if locks.ntuples:
                outcome = self._released("a SQL tool may not change a database role")
            elif call.terms.undo is not None and rows.touched == 0:
                outcome = _failed(_NO_DATA, "The undo found no row, so it has undone nothing.")
            else:
                return Answer(200, JSON_HEADERS, rows.finish())
        except Problem as problem:  # the configuration has changed since the call was stored
            outcome = Outcome(State.RELEASED, Grounds.ROLLED_BACK, note=problem.detail)
        except TooLong:
            outcome = _over(rows.too_long())
        except OverLimit as limit:
            outcome = _over(limit)
        except Unanswerable as cause:
            outcome = self._released(str(cause))
        except psycopg.Error as error:
            outcome = self._outcome(error)
        finally:
            rows.close()
        raise StatementFailed(outcome)

    def _outcome(self, error: psycopg.Error) -> Outcome:
        sqlstate, message = error.sqlstate, error.diag.message_primary
        if sqlstate and sqlstate.startswith(_REFUSALS):
            return _failed(sqlstate, message, error.diag.constraint_name)
        return self._released(message or "no connection", sqlstate=sqlstate)

    def _released(self, cause: str, **facts: str | None) -> Outcome:
        cause = cause[:_MAX_CAUSE_CHARACTERS]
        log.warning("tool %s rolled back: %r", self._name, cause)
        note = f"The statement was rolled back: {cause}."
        return Outcome(State.RELEASED, Grounds.ROLLED_BACK, note=note, facts=facts)


def _over(limit: OverLimit) -> Outcome:
    """Final, as the database's own refusals are: a retry would only fetch as much again."""
    message = f"The statement was rolled back: it returned {limit}. Ask for less."
    return _failed(_PROGRAM_LIMIT_EXCEEDED, message)


def _failed(sqlstate: str, message: str | None, constraint: str | None = None) -> Outcome:
    refusal = {"code": sqlstate, "constraint": constraint, "message": message}
    answer = Answer(422, JSON_HEADERS, msgspec.json.encode({"error": refusal}))
    return Outcome(State.FAILED, Grounds.ROLLED_BACK, answer, facts={"sqlstate": sqlstate})
