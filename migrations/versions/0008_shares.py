"""Bound headers, and each caller's share of the log and of storage."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0008"
down_revision = "0007"

SCHEMA = "effect_gateway"


def upgrade() -> None:
    op.add_column("effects", sa.Column("header_digests", JSONB()), schema=SCHEMA)
