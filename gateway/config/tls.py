"""What a `ca_file` key means."""

import ssl
from pathlib import Path

from gateway.model.errors import GatewayError


def context(ca_file: Path | None) -> ssl.SSLContext | bool:
    """For aiohttp. With no file, the system's authorities are trusted."""
    if ca_file is None:
        return True
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise GatewayError(
            f"ca_file: {ca_file} is not a readable file of PEM certificates ({error})."
        ) from None
