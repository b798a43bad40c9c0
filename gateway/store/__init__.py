"""PostgreSQL: the schema, named queries, batching and the embedded server."""
