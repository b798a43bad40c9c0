"""Effects in bulk, with only what reconciling compares."""

import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from gateway.model.effect import RUN_TOOL
from gateway.model.errors import GatewayError
from gateway.model.messages import Request
from gateway.store.postgres.connection import ByteArray
from gateway.store.postgres.database import Transaction

_COLUMNS = """
id::text, caller, tool, key, state, conflict, state = 'released' AND due_at IS NOT NULL,
grounds, follows::text, user_id
"""

_BY_KEY = f"""
SELECT key_digest, {_COLUMNS} FROM effect_gateway.effects WHERE key_digest = ANY($1::bytea[])
UNION ALL
SELECT digest, e.* FROM effect_gateway.added_keys, LATERAL (
    SELECT {_COLUMNS} FROM effect_gateway.effects WHERE key_digest = effect_key OFFSET 0
) e WHERE digest = ANY($1::bytea[])
"""

# One step through the index for each caller, not one for each effect.
_CALLERS = """
WITH RECURSIVE found (caller) AS (
    SELECT min(caller) FROM effect_gateway.effects
    UNION ALL
    SELECT (SELECT min(caller) FROM effect_gateway.effects WHERE caller > found.caller)
    FROM found WHERE caller IS NOT NULL
)
SELECT caller FROM found WHERE caller IS NOT NULL
"""

_OF_CALLER = f"""
SELECT {_COLUMNS} FROM effect_gateway.effects e
WHERE caller = $1 AND id > $2::uuid AND id < $3::uuid
  AND terms->>'read' IS NULL  -- a run's recorded read is no effect to its caller
  AND (cardinality($4::text[]) = 0 OR tool = ANY($4))
  AND ($5::timestamptz IS NULL OR created_at >= $5) AND ($6::timestamptz IS NULL OR created_at < $6)
  AND ($8::text IS NULL OR coalesce(user_id, '') = $8)
ORDER BY e.id LIMIT $7
"""

# No index serves this one. It is asked only where a tool shares keys among callers.
_SHARED_WITH = f"""
SELECT DISTINCT e.* FROM effect_gateway.added_keys k, LATERAL (
    SELECT {_COLUMNS} FROM effect_gateway.effects
    WHERE key_digest = effect_key AND caller <> k.caller OFFSET 0
) e WHERE k.caller = $1
"""

_STEPS = f"""
SELECT at, e.* FROM json_to_recordset($1::json) AS wanted (at integer, run bytea, step text)
JOIN effect_gateway.effects r ON r.key_digest = wanted.run AND NOT r.erased
LEFT JOIN effect_gateway.steps s ON s.run = r.id AND s.step = wanted.step
LEFT JOIN LATERAL (
    SELECT {_COLUMNS} FROM effect_gateway.effects WHERE key_digest = s.key_digest OFFSET 0
) e ON true
"""

_REQUESTS = """
SELECT id::text, substring(message FOR 8192)
FROM effect_gateway.effects e JOIN effect_gateway.payloads p
  ON p.effect_id = e.id AND p.revision = e.request_revision
WHERE e.id = ANY($1::uuid[])
"""

_HAS_EFFECTS = "SELECT EXISTS (SELECT FROM effect_gateway.log_labels WHERE label = 'tool:' || $1)"


class EffectSummary(NamedTuple):
    id: str
    caller: str
    tool: str
    key: str | None
    state: str
    conflict: bool
    restarts: bool  # released, and the gateway is about to try it again
    grounds: str | None
    follows: str | None
    user_id: str | None

    @property
    def is_run(self) -> bool:
        return self.tool == RUN_TOOL


@dataclass(frozen=True, slots=True)
class Scope:
    """The effects that a record is meant to cover."""

    caller: str | None = None
    tools: Sequence[str] = ()
    since: datetime | None = None  # by the time of the first request
    until: datetime | None = None
    user: str | None = None  # an id or `users.NOBODY`; in `admin`, also a name


async def summaries_by_key(
    tx: Transaction, key_digests: Sequence[bytes]
) -> dict[bytes, list[EffectSummary]]:
    """Every effect that each key has reached."""
    found: dict[bytes, list[EffectSummary]] = {}
    for digest, *row in await tx.rows(_BY_KEY, ByteArray(key_digests), binary=True):
        found.setdefault(digest, []).append(EffectSummary(*row))
    return found


async def summaries_shared_with(tx: Transaction, caller: str) -> list[EffectSummary]:
    """Other callers' effects that this one's keys have reached, as if they were its own."""
    rows = await tx.rows(_SHARED_WITH, caller, binary=True)
    return [EffectSummary(*row)._replace(caller=caller) for row in rows]


async def steps_of_runs(
    tx: Transaction, wanted: Sequence[tuple[int, bytes, str]]
) -> list[tuple[int, EffectSummary | None]]:
    """For each number, run's key and step: the number and the step's effect, if the run is kept."""
    given = [{"at": at, "run": f"\\x{run.hex()}", "step": step} for at, run, step in wanted]
    rows = await tx.rows(_STEPS, json.dumps(given), binary=True)
    return [(at, EffectSummary(*row) if row[0] else None) for at, *row in rows]


async def requests_of(tx: Transaction, effect_ids: Sequence[str]) -> dict[str, Request]:
    """With only the start of their bodies."""
    found = {}
    for effect_id, start in await tx.rows(_REQUESTS, list(effect_ids), binary=True):
        with suppress(GatewayError):  # a head that was cut short
            found[effect_id] = Request.unpack(start)
    return found


async def callers_with_effects(tx: Transaction) -> list[str]:
    return [caller for (caller,) in await tx.rows(_CALLERS)]


async def tool_was_used(tx: Transaction, tool: str) -> bool:
    return bool(await tx.value(_HAS_EFFECTS, tool))


async def summaries_of_caller(
    tx: Transaction, caller: str, scope: Scope, after: str | None, limit: int
) -> list[EffectSummary]:
    """Oldest first, after the effect with the id `after`."""
    first = after or (least_id(scope.since, -1) if scope.since else str(uuid.UUID(int=0)))
    last = least_id(scope.until, 2) if scope.until else str(uuid.UUID(int=2**128 - 1))
    rows = await tx.rows(
        _OF_CALLER,
        *(caller, first, last, list(scope.tools), scope.since, scope.until, limit, scope.user),
        binary=True,
    )
    return [EffectSummary(*row) for row in rows]


def least_id(time: datetime, margin_ms: int = 0) -> str:
    """An effect's id starts with its milliseconds, in 48 bits, so a period is a range of ids."""
    return str(uuid.UUID(int=max(0, int(time.timestamp() * 1000) + margin_ms) << 80))
