"""Counting effects by when they began, which their ids tell. Only indexes are read."""

from collections.abc import Sequence
from datetime import datetime

import msgspec

from gateway.model.states import State
from gateway.store.postgres.database import Transaction
from gateway.store.reconcile import least_id
from gateway.store.schema.tables import UNUSUAL

_IN_SPAN = "FROM effect_gateway.effects WHERE id >= low AND id < high"

_COUNT = f"""
SELECT CASE WHEN totalled THEN (SELECT count(*) {_IN_SPAN}) END,
       (SELECT count(*) {_IN_SPAN} AND state = 'running'),
       ARRAY(
           SELECT (SELECT count(*) {_IN_SPAN} AND state = name AND {UNUSUAL})
           FROM unnest($2::text[]) AS name
       )
FROM json_to_recordset($1::json) AS span (low uuid, high uuid, totalled boolean)
"""

_BOUNDED = "SELECT set_config('statement_timeout', $1, true), set_config('jit', 'off', true)"

_UNUSUAL = [state for state in State if state not in (State.RUNNING, State.SUCCEEDED)]


async def bound(tx: Transaction, patience_seconds: int) -> None:
    await tx.rows(_BOUNDED, f"{patience_seconds}s")


async def count(
    tx: Transaction, spans: Sequence[tuple[datetime, datetime, bool]], patience_seconds: int
) -> list[tuple[int | None, dict[State, int]]]:
    """For each span: its total, where that is asked for, and every state's but `succeeded`."""
    asked = [
        {"low": least_id(start), "high": least_id(end), "totalled": totalled}
        for start, end, totalled in spans
    ]
    await bound(tx, patience_seconds)
    rows = await tx.rows(_COUNT, msgspec.json.encode(asked).decode(), list(map(str, _UNUSUAL)))
    return [
        (total, {State.RUNNING: running, **dict(zip(_UNUSUAL, unusual, strict=True))})
        for total, running, unusual in rows
    ]
