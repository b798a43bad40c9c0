"""What the gateway keeps against a clock that steps."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "clock",
        sa.Column("singleton", sa.Boolean(), primary_key=True),
        sa.Column("mark", JSONB(), nullable=True),
        sa.CheckConstraint("singleton", name="clock_has_one_row"),
        schema="effect_gateway",
    )
    op.execute("INSERT INTO effect_gateway.clock (singleton) VALUES (true)")
