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
        "effects_runs", "effects", ["id"], schema=SCHEMA, postgresql_where=sa.text("tool = '_run'")
    )
    op.create_table(
        "steps",
        sa.Column("run", sa.Uuid(), nullable=False),
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("position", sa.BigInteger(), sa.Identity(always=True), nullable=False),
        sa.Column("hint", sa.Text(), nullable=True),
        sa.Column("key_digest", sa.LargeBinary(), nullable=True),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=True),
        sa.Column("note", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("run", "step", name="steps_pkey"),
        sa.CheckConstraint("key_digest IS NOT NULL OR note IS NOT NULL", name="steps_recorded"),
        schema=SCHEMA,
    )
    op.create_index("steps_by_key", "steps", ["key_digest"], schema=SCHEMA)
