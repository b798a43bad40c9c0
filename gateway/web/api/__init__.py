"""The /v1 API. Each route is a thin call to the engine, which also checks roles."""
