"""Bound headers, and each caller's share of the log and of storage."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0008"
down_revision = "0007"

SCHEMA = "effect_gateway"


def upgrade() -> None:
    op.add_column("effects", sa.Column("header_digests", JSONB()), schema=SCHEMA)
    op.create_table(
        "refusal_windows",
        sa.Column("owner", sa.Uuid(), primary_key=True),
        sa.Column("caller", sa.Text(), primary_key=True),
        sa.Column("ends_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("content", JSONB(), nullable=False),
        sa.Index("refusal_windows_ending", "ends_at"),
        schema=SCHEMA,
    )
    op.create_table(
        "stored_by_effect",
        sa.Column("effect_id", sa.Uuid(), primary_key=True),
        sa.Column("caller", sa.Text(), nullable=False),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        schema=SCHEMA,
    )
    op.create_table(
        "stored_by_caller",
        sa.Column("caller", sa.Text(), primary_key=True),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        schema=SCHEMA,
    )
    op.create_table(
        "stored_undone",
        sa.Column("effect_id", sa.Uuid(), primary_key=True),
        sa.Column("caller", sa.Text(), nullable=False),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        sa.Index("stored_undone_by_caller", "caller", "effect_id"),
        schema=SCHEMA,
    )
