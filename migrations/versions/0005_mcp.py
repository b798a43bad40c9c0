"""What MCP sessions share between replicas."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

SCHEMA = "effect_gateway"


def upgrade() -> None:
    op.add_column("gateway", sa.Column("session_secret", sa.LargeBinary()), schema=SCHEMA)
    fill = sa.text("UPDATE effect_gateway.gateway SET session_secret = :secret")
    op.execute(fill.bindparams(secret=secrets.token_bytes(32)))
    op.alter_column("gateway", "session_secret", nullable=False, schema=SCHEMA)
    op.create_table(
        "mailbox",
        sa.Column("address", sa.LargeBinary(), primary_key=True),
        sa.Column("asked_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("message", sa.LargeBinary(), nullable=True),
        schema=SCHEMA,
    )
