"""What each caller stores with no grant's say: runs, and keys cancelled before their first use."""

from gateway.model.effect import Effect
from gateway.store.database import Transaction

_ADD = """
WITH own AS (
    INSERT INTO effect_gateway.stored_by_effect AS s (effect_id, caller, bytes)
    VALUES ($1::uuid, $2, $3)
    ON CONFLICT (effect_id) DO UPDATE SET bytes = s.bytes + excluded.bytes
)
INSERT INTO effect_gateway.stored_by_caller AS s (caller, bytes) VALUES ($2, $3)
ON CONFLICT (caller) DO UPDATE SET bytes = s.bytes + excluded.bytes
RETURNING bytes
"""

_FREE = """
WITH freed AS (
    DELETE FROM effect_gateway.stored_by_effect WHERE effect_id = ANY($1::uuid[])
    RETURNING caller, bytes
)
UPDATE effect_gateway.stored_by_caller s SET bytes = s.bytes - total.bytes
FROM (SELECT caller, sum(bytes) AS bytes FROM freed GROUP BY caller) total
WHERE s.caller = total.caller
"""

_MAY_CALL = """
SELECT EXISTS (SELECT FROM effect_gateway.grants WHERE caller = $1)
    OR (SELECT policy_digest IS NOT NULL FROM effect_gateway.gateway WHERE singleton)
"""


async def add(tx: Transaction, effect: Effect, size: int) -> int:
    """Returns its caller's total."""
    return int(await tx.value(_ADD, effect.id, effect.caller, size))


async def free(tx: Transaction, effect_ids: list[str]) -> None:
    await tx.rows(_FREE, effect_ids)


async def may_call(tx: Transaction, caller: str) -> bool:
    """Whether it has ever had a grant, or an activated policy might allow it without one."""
    return bool(await tx.value(_MAY_CALL, caller))
