"""Budgets that belong to a caller's pattern, and limits that outlast their grant."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

SCHEMA = "effect_gateway"

# With the one spelling of each pattern, as gateway.model.patterns.canonical gives it.
GRANTS = r"""
SELECT id, caller, created_at, revoked_at, least(revoked_at, expires_at) AS ends_at,
       (max, approve_over, budgets) <> ('{}', '{}', '[]') AS is_limited,
       CASE WHEN action ~ '^\*+\.\*+$' THEN '*' ELSE regexp_replace(action, '\*+', '*', 'g') END
           AS pattern
FROM effect_gateway.grants
"""

# An ended grant binds on only if it has limits, is the last of its pattern to end, and no grant
# that covers it was added after its end.
LIFT = rf"""
WITH known AS ({GRANTS}), ranked AS (
    SELECT *, row_number() OVER (
        PARTITION BY caller, pattern ORDER BY ends_at DESC NULLS FIRST, created_at DESC, id DESC
    ) AS from_last
    FROM known
), newest AS (
    SELECT caller, replace(replace(pattern, '_', '!_'), '*', '%') AS matcher,
           max(created_at) AS added_at
    FROM known GROUP BY caller, pattern
), covered AS (
    SELECT id FROM ranked JOIN newest USING (caller)
    WHERE from_last = 1 AND is_limited AND added_at > ends_at AND pattern LIKE matcher ESCAPE '!'
)
UPDATE effect_gateway.grants SET lifted_at = now() WHERE id IN (
    SELECT id FROM ranked
    WHERE (revoked_at IS NOT NULL OR ends_at <= now()) AND (from_last > 1 OR NOT is_limited)
    UNION SELECT id FROM covered
)
"""

# A meter's name began with its grant's id. Charges to meters that retention has dropped move
# nothing, so their effects are left as they are.
MOVE_METERS = f"""
WITH renamed AS (
    DELETE FROM effect_gateway.meters m USING ({GRANTS}) g WHERE g.id = split_part(name, ' ', 1)
    RETURNING name AS old, caller || ':' || pattern || substr(name, length(g.id) + 1) AS new,
              m.ends_at, used
), merged AS (
    INSERT INTO effect_gateway.meters (name, ends_at, used)
    SELECT new, max(ends_at), sum(used) FROM renamed GROUP BY new
), recharged AS (
    SELECT id, jsonb_agg(
        jsonb_set(charge, '{{meter}}', coalesce(to_jsonb(new), charge -> 'meter')) ORDER BY place
    ) AS charges
    FROM effect_gateway.effects
    CROSS JOIN jsonb_array_elements(charges) WITH ORDINALITY c (charge, place)
    LEFT JOIN renamed ON old = charge ->> 'meter'
    WHERE jsonb_typeof(charges) = 'array' AND charges <> '[]'
    GROUP BY id HAVING count(new) > 0
)
UPDATE effect_gateway.effects e SET charges = recharged.charges
FROM recharged WHERE e.id = recharged.id
"""


def upgrade() -> None:
    op.add_column("grants", sa.Column("lifted_at", sa.DateTime(timezone=True)), schema=SCHEMA)
    op.execute(LIFT)
    op.drop_index("grants_live", "grants", schema=SCHEMA)
    op.execute(
        "CREATE INDEX grants_live ON effect_gateway.grants (caller, coalesce(expires_at, "
        "'infinity')) WHERE revoked_at IS NULL AND lifted_at IS NULL"
    )
    op.execute(
        "CREATE INDEX grants_ending ON effect_gateway.grants (caller, split_part(action, '*', 1)) "
        "WHERE lifted_at IS NULL AND (revoked_at IS NOT NULL OR expires_at IS NOT NULL)"
    )
    # Meters before effects, as every writer locks them, and no spending while they move.
    op.execute("LOCK TABLE effect_gateway.meters IN EXCLUSIVE MODE")
    op.execute(MOVE_METERS)
    # A replica of the last release that still runs would otherwise start each budget afresh.
    op.create_check_constraint("meters_of_a_pattern", "meters", "name ~ '^[^ ]+:'", schema=SCHEMA)
