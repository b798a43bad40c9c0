"""The proxy and the API, as a thin layer over the engine."""
