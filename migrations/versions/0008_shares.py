"""Bound headers, and each caller's share of the log and of storage."""

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    pass
