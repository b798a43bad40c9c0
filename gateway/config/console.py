"""The `[console]` section."""

from gateway.config.values import HeaderName, Seconds, Section, Selectors


class Console(Section):
    session_seconds: Seconds = 8 * 3600  # a shift
    mask: Selectors = ()
    mask_headers: tuple[HeaderName, ...] = ()
