"""The log that numbers and signs receipts, and the cursors of webhooks."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0002"
down_revision = "0001"

SCHEMA = "effect_gateway"


def upgrade() -> None:
    op.create_table(
        "log",
        sa.Column("singleton", sa.Boolean(), primary_key=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("peaks", sa.LargeBinary(), nullable=False),
        sa.Column("unnumbered", postgresql.JSONB(), nullable=False),
        sa.Column("extended_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("checkpoint", sa.Text()),
        sa.Column("signed_size", sa.BigInteger(), nullable=False),
        sa.CheckConstraint("singleton", name="log_has_one_row"),
        sa.CheckConstraint("signed_size <= size", name="log_signs_what_it_has"),
        schema=SCHEMA,
    )
    op.create_table(
        "log_stretches",
        sa.Column("first_index", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("first_id", sa.BigInteger(), nullable=False),
        sa.Column("length", sa.Integer(), nullable=False),
        sa.Column("leaf_hashes", sa.LargeBinary(), nullable=False),
        sa.UniqueConstraint("first_id", name="log_stretches_by_id"),
        schema=SCHEMA,
    )
    # Hashes do not compress, so PostgreSQL need not try.
    op.execute(f"ALTER TABLE {SCHEMA}.log_stretches ALTER leaf_hashes SET STORAGE EXTERNAL")
    op.create_table(
        "log_nodes",
        sa.Column("height", sa.SmallInteger(), primary_key=True, autoincrement=False),
        sa.Column("first_index", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("hash", sa.LargeBinary(), nullable=False),
        schema=SCHEMA,
    )
    op.create_table(
        "log_labels",
        sa.Column("label", sa.Text(collation="C"), primary_key=True),
        sa.Column("block", sa.BigInteger(), primary_key=True, autoincrement=False),
        schema=SCHEMA,
    )
    op.create_table(
        "log_keys",
        sa.Column("verifier_key", sa.Text(), primary_key=True),
        sa.Column("added_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("retired_at", sa.DateTime(timezone=True)),
        schema=SCHEMA,
    )
    op.create_table(
        "webhook_cursors",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("after", sa.BigInteger(), nullable=False),
        sa.Column("holder", sa.Text()),
        sa.Column("free_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("last_error", sa.Text()),
        schema=SCHEMA,
    )
