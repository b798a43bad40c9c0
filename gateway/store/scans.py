"""The repeated scans behind recovery and retention."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from gateway.model.effect import RUN_TOOL, Effect
from gateway.store import effects, storage
from gateway.store.database import Transaction

_ABANDONED = f"""
SELECT {effects.AS_JSON}::text FROM (
    SELECT * FROM effect_gateway.effects
    WHERE state = 'running' AND tool <> '{RUN_TOOL}' AND (
        deadline < $1
        OR owner NOT IN (SELECT id FROM effect_gateway.owners WHERE ended_at IS NULL)
    )
    LIMIT $2
) e
"""

# Moving `due_at` on keeps other replicas away for a while. It is a courtesy: what is done with
# the effect is still guarded by its revision.
_TAKE_DUE = f"""
WITH e AS (
    UPDATE effect_gateway.effects SET due_at = $2
    WHERE id = ANY(ARRAY(
        SELECT id FROM effect_gateway.effects
        WHERE due_at <= $1 AND tool = ANY($3::text[])
        ORDER BY due_at LIMIT $4 FOR UPDATE SKIP LOCKED
    ))
    RETURNING *
)
SELECT {effects.AS_JSON}::text FROM e
"""

_RESCHEDULE = """
UPDATE effect_gateway.effects SET due_at = $3 WHERE id = $1::uuid AND revision = $2
"""

_EXPIRE = """
UPDATE effect_gateway.effects
SET erased = true, key = NULL, subject = NULL, claims = NULL, salt = NULL, step = NULL,
    revision = revision + 1
WHERE id = ANY(ARRAY(
    SELECT id FROM effect_gateway.effects e
    WHERE tool = $1 AND updated_at < $2
      AND NOT erased AND state IN ('succeeded', 'failed', 'released', 'cancelled')
      AND NOT conflict AND due_at IS NULL
      -- An unfinished run needs its steps' answers to resume.
      AND NOT EXISTS (
          SELECT FROM effect_gateway.steps s JOIN effect_gateway.effects r ON r.id = s.run
          WHERE s.key_digest = e.key_digest AND r.state IN ('running', 'in_doubt', 'released')
          OFFSET 0
      )
    ORDER BY updated_at LIMIT $3 FOR UPDATE SKIP LOCKED
))
RETURNING id::text
"""

_DROP_PAYLOADS = """
WITH steps AS (DELETE FROM effect_gateway.steps WHERE run = ANY($1::uuid[]))
DELETE FROM effect_gateway.payloads WHERE effect_id = ANY($1::uuid[])
"""


async def abandoned(tx: Transaction, overdue_before: datetime | None, limit: int) -> list[Effect]:
    """Running effects whose owner has ended, or whose deadline lies before `overdue_before`."""
    return effects.decode(await tx.value(_ABANDONED, overdue_before, limit))


async def take_due(
    tx: Transaction, tools: Sequence[str], hold_seconds: float, limit: int
) -> list[Effect]:
    until = tx.now + timedelta(seconds=hold_seconds)
    return effects.decode(await tx.value(_TAKE_DUE, tx.now, until, list(tools), limit))


async def reschedule(tx: Transaction, effect: Effect, due_at: datetime | None) -> None:
    await tx.rows(_RESCHEDULE, effect.id, effect.revision, due_at)


async def expire(tx: Transaction, tool: str, before: datetime, limit: int) -> int:
    """Reduce resolved effects to their tombstones. Returns how many."""
    expired = [effect_id for (effect_id,) in await tx.rows(_EXPIRE, tool, before, limit)]
    await drop_payloads(tx, expired)
    return len(expired)


async def drop_payloads(tx: Transaction, effect_ids: list[str]) -> None:
    if effect_ids:
        await tx.rows(_DROP_PAYLOADS, effect_ids)
        await storage.free(tx, effect_ids)
