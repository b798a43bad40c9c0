"""Runs, whose steps are effects."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

SCHEMA = "effect_gateway"


def upgrade() -> None:
    op.add_column("effects", sa.Column("run", sa.Uuid(), nullable=True), schema=SCHEMA)
    op.add_column("effects", sa.Column("step", sa.Text(), nullable=True), schema=SCHEMA)
    op.create_index(
        "effects_by_run",
        "effects",
        ["run", "id"],
        schema=SCHEMA,
        postgresql_where=sa.text("run IS NOT NULL"),
    )
