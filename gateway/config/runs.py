"""The `[runs]` section."""

from gateway.config.values import Section


class Runs(Section):
    pass
