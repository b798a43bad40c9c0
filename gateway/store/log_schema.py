"""The tables of the receipt log. Numbering a receipt never writes to the receipt's own row."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Integer,
    LargeBinary,
    SmallInteger,
    Table,
    Text,
    UniqueConstraint,
)
from sqlalchemy.dialects.postgresql import JSONB

from gateway.store.schema import TIME, metadata

# The log is read, filtered and hashed in blocks of this many receipts. Stored rows depend on it.
BLOCK = 256


log = Table(
    "log",
    metadata,
    Column("singleton", Boolean, primary_key=True),
    Column("name", Text, nullable=False),  # of its keys; a restore changes only the origin
    Column("origin", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("peaks", LargeBinary, nullable=False),  # the tree's frontier
    Column("unnumbered", JSONB, nullable=False),  # ranges of receipt ids that may yet appear
    Column("extended_at", TIME, nullable=False),
    Column("checkpoint", Text),  # readers see only what this covers
    Column("signed_size", BigInteger, nullable=False),
    CheckConstraint("singleton", name="log_has_one_row"),
    CheckConstraint("signed_size <= size", name="log_signs_what_it_has"),
)

# A stretch of receipts whose ids and indexes both rise by one. None spans two blocks.
log_stretches = Table(
    "log_stretches",
    metadata,
    Column("first_index", BigInteger, primary_key=True, autoincrement=False),
    Column("first_id", BigInteger, nullable=False),
    Column("length", Integer, nullable=False),
    Column("leaf_hashes", LargeBinary, nullable=False),
    UniqueConstraint("first_id", name="log_stretches_by_id"),
)

# The roots of perfect subtrees of one block or more. Smaller ones are computed when needed.
log_nodes = Table(
    "log_nodes",
    metadata,
    Column("height", SmallInteger, primary_key=True, autoincrement=False),
    Column("first_index", BigInteger, primary_key=True, autoincrement=False),
    Column("hash", LargeBinary, nullable=False),
)

# Which blocks mention a caller, a tool, a type or a day, so that a filter skips the rest.
log_labels = Table(
    "log_labels",
    metadata,
    Column("label", Text(collation="C"), primary_key=True),
    Column("block", BigInteger, primary_key=True, autoincrement=False),
)

# Public halves only.
log_keys = Table(
    "log_keys",
    metadata,
    Column("verifier_key", Text, primary_key=True),
    Column("added_at", TIME, nullable=False),
    Column("retired_at", TIME),
)

webhook_cursors = Table(
    "webhook_cursors",
    metadata,
    Column("name", Text, primary_key=True),
    Column("after", BigInteger, nullable=False),  # the last index that needs no delivery
    Column("holder", Text),  # the one process that delivers, until `free_at`
    Column("free_at", TIME, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("last_error", Text),
)
