"""What a scrape reads. Each query walks a partial index, so finished effects cost it nothing."""

from typing import NamedTuple

from gateway.model.effect import RUN_TOOL
from gateway.store import authority, leases
from gateway.store.postgres.database import Transaction

# Doubt survives `running`, so that a re-send does not make an old doubt look settled. A run's next
# attempt is ordinary work, though, so a run is in doubt only from the end of one to the next.
_OPEN = f"""
SELECT tool,
       count(*) FILTER (WHERE state = 'running'),
       count(*) FILTER (WHERE doubt),
       count(*) FILTER (WHERE state = 'in_doubt' AND due_at IS NULL),
       count(*) FILTER (WHERE waits),
       coalesce(extract(epoch FROM $1 - min(sent_at) FILTER (
           WHERE doubt AND isfinite(sent_at)
       )), 0)::float8,
       coalesce(extract(epoch FROM $1 - min(created_at) FILTER (
           WHERE waits AND isfinite(created_at)
       )), 0)::float8
FROM (
    SELECT tool, state, doubt, due_at, created_at,
           CASE tool WHEN '{RUN_TOOL}' THEN updated_at ELSE coalesce(first_sent_at, created_at) END
               AS sent_at,
           state = 'pending' AND approval IS NULL AS waits
    FROM effect_gateway.effects
    WHERE state = 'pending' OR state = 'in_doubt' AND NOT terms ? 'observed'
    UNION ALL
    SELECT tool, state, doubt AND tool <> '{RUN_TOOL}', due_at, created_at,
           coalesce(first_sent_at, created_at), false
    FROM effect_gateway.effects WHERE state = 'running'
) e
GROUP BY tool
"""

_CONFLICTS = "SELECT tool, count(*) FROM effect_gateway.effects WHERE conflict GROUP BY tool"

# The first receipt of each range that has no index yet, and the first with one but no signature.
_LOG = """
SELECT signed_size, coalesce(extract(epoch FROM $1 - least(
    (
        SELECT min(first.time) FROM jsonb_array_elements(unnumbered) AS ids, LATERAL (
            SELECT time FROM effect_gateway.receipts
            WHERE id >= (ids->>0)::bigint AND id < (ids->>1)::bigint AND isfinite(time)
            ORDER BY id LIMIT 1
        ) first
    ),
    (
        SELECT time FROM effect_gateway.receipts
        WHERE signed_size < size AND isfinite(time) AND id = (
            SELECT first_id + signed_size - first_index FROM effect_gateway.log_stretches
            WHERE first_index <= signed_size ORDER BY first_index DESC LIMIT 1
        )
    )
)), 0)::float8
FROM effect_gateway.log WHERE singleton
"""

_WEBHOOKS = """
SELECT name, after, failures,
       (SELECT count(*) FROM effect_gateway.webhook_skips WHERE webhook = name)
FROM effect_gateway.webhook_cursors
"""


class OpenEffects(NamedTuple):
    """One tool's effects that have not ended."""

    tool: str
    running: int
    in_doubt: int
    needs_operator: int
    pending: int
    oldest_in_doubt_seconds: float
    oldest_pending_seconds: float


class GaugeReadings(NamedTuple):
    open: list[OpenEffects]
    conflicts: dict[str, int]
    signed_size: int
    lag_seconds: float
    replicas: int
    paused: set[str]
    webhooks: list[tuple[str, int, int, int]]  # name, cursor, failures, skipped


async def read(tx: Transaction, timeout_seconds: float) -> GaugeReadings:
    await tx.rows("SELECT set_config('statement_timeout', $1, true)", f"{timeout_seconds}s")
    [(signed_size, lag_seconds)] = await tx.rows(_LOG, tx.now) or [(0, 0)]
    return GaugeReadings(
        [OpenEffects(*row) for row in await tx.rows(_OPEN, tx.now)],
        dict(await tx.rows(_CONFLICTS)),
        signed_size,
        max(lag_seconds, 0),
        len(await leases.live(tx)),
        set(await authority.paused(tx)),
        await tx.rows(_WEBHOOKS),
    )
