"""How the embedded server reports failure."""

from pathlib import Path

from gateway.model.errors import GatewayError

LOG_TAIL_LINES = 12  # Enough for one failed start.


class EmbeddedError(GatewayError):
    """The embedded PostgreSQL server could not be set up, started or stopped."""


def with_log_tail(message: str, log: Path) -> EmbeddedError:
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    return EmbeddedError("\n  ".join([f"{message} The end of {log}:", *lines[-LOG_TAIL_LINES:]]))
