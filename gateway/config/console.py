"""The `[console]` section."""

from gateway.config.values import Section


class Console(Section):
    pass
