"""PostgreSQL: the schema, named queries, batching and the embedded server."""

from gateway.store import log_schema as log_schema  # so that `schema.metadata` has every table
