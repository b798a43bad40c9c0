"""gateway.toml, checked."""
