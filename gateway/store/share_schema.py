"""The tables that hold each caller to its share of the log and of storage."""

from sqlalchemy import BigInteger, Column, Index, Table, Text, Uuid
from sqlalchemy.dialects.postgresql import JSONB

from gateway.store.schema import TIME, metadata

refusal_windows = Table(
    "refusal_windows",
    metadata,
    Column("owner", Uuid, primary_key=True),
    Column("caller", Text, primary_key=True),
    Column("ends_at", TIME, nullable=False),
    Column("content", JSONB, nullable=False),  # gateway.model.refusal_window.Window
    Index("refusal_windows_ending", "ends_at"),
)

stored_by_effect = Table(
    "stored_by_effect",
    metadata,
    Column("effect_id", Uuid, primary_key=True),
    Column("caller", Text, nullable=False),
    Column("bytes", BigInteger, nullable=False),
)

# The sums of those.
stored_by_caller = Table(
    "stored_by_caller",
    metadata,
    Column("caller", Text, primary_key=True),
    Column("bytes", BigInteger, nullable=False),
)

# Effects that were released, failed or cancelled by their caller, and still have their bodies.
stored_undone = Table(
    "stored_undone",
    metadata,
    Column("effect_id", Uuid, primary_key=True),
    Column("caller", Text, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Index("stored_undone_by_caller", "caller", "effect_id"),
)
