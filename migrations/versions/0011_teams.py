"""Approvers' groups, and approvals by several people."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0011"
down_revision = "0010"

SCHEMA = "effect_gateway"


def upgrade() -> None:
    for table, column in (
        ("callers", sa.Column("groups", JSONB(), nullable=False, server_default="[]")),
        ("grants", sa.Column("approvers", sa.Text())),
        ("grants", sa.Column("approvals", sa.Integer(), nullable=False, server_default="1")),
        ("effects", sa.Column("review", JSONB())),
    ):
        op.add_column(table, column, schema=SCHEMA)
    op.create_table(
        "webhook_skips",
        sa.Column("webhook", sa.Text(), primary_key=True),
        sa.Column("receipt_index", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("error", sa.Text(), nullable=False),
        sa.Column("resend", sa.Boolean(), nullable=False),
        schema=SCHEMA,
    )
