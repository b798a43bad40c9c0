"""PostgreSQL: the schema, named queries, batching and the embedded server."""

# So that `schema.metadata` has every table.
from gateway.store import clock as clock
from gateway.store import console_schema as console_schema
from gateway.store import log_schema as log_schema
from gateway.store import share_schema as share_schema
