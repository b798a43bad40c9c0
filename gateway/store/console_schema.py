"""The console's sessions, and the indexes behind its search and its chart."""

from sqlalchemy import Column, ForeignKey, Index, LargeBinary, Table, Text, text

from gateway.store.schema import TIME, credentials, effects, metadata

sessions = Table(
    "sessions",
    metadata,
    Column("digest", LargeBinary, primary_key=True),  # of the cookie's secret
    Column("credential_id", Text, ForeignKey(credentials.c.id), nullable=False),
    Column("created_at", TIME, nullable=False),
    Column("expires_at", TIME, nullable=False),
    Column("notice", Text),  # what the last change did, until a page has said it
)

# An effect that runs and succeeds writes one entry here: none as it is admitted, one as it settles.
UNUSUAL = "state <> 'running' AND state <> 'succeeded'"
Index(
    "effects_unusual",
    effects.c.state,
    effects.c.id,
    postgresql_include=["tool", "caller"],
    postgresql_where=text(UNUSUAL),
)
Index(
    "effects_by_tool",
    effects.c.tool,
    effects.c.caller,
    effects.c.id,
    postgresql_include=["state"],
    postgresql_where=text("state <> 'running'"),
)
