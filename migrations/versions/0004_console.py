"""The console's sessions, and indexes to search effects by tool and by state."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

SCHEMA = "effect_gateway"


def upgrade() -> None:
    op.create_table(
        "sessions",
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("credential_id", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("notice", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("digest", name="sessions_pkey"),
        sa.ForeignKeyConstraint(
            ["credential_id"], [f"{SCHEMA}.credentials.id"], name="sessions_credential_id_fkey"
        ),
        schema=SCHEMA,
    )
    op.create_index(
        "effects_unusual",
        "effects",
        ["state", "id"],
        schema=SCHEMA,
        postgresql_include=["tool", "caller"],
        postgresql_where=sa.text("state <> 'running' AND state <> 'succeeded'"),
    )
    op.create_index(
        "effects_by_tool",
        "effects",
        ["tool", "caller", "id"],
        schema=SCHEMA,
        postgresql_include=["state"],
        postgresql_where=sa.text("state <> 'running'"),
    )
