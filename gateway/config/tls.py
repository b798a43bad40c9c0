"""What the keys that name certificates mean."""

import ssl
from functools import cache
from pathlib import Path

from gateway.model.errors import GatewayError


def context(ca_file: Path | None) -> ssl.SSLContext | bool:
    """For aiohttp. With no file, the system's authorities are trusted."""
    return True if ca_file is None else trusting(ca_file)


def trusting(ca_file: Path | None) -> ssl.SSLContext:
    if ca_file is None:
        return _system()
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise GatewayError(
            f"ca_file: {ca_file} is not a readable file of PEM certificates ({error})."
        ) from None


@cache
def _system() -> ssl.SSLContext:
    """Once, since it takes a megabyte."""
    return ssl.create_default_context()


def serving(cert_file: Path, key_file: Path | None, client_ca_file: Path | None) -> ssl.SSLContext:
    """TLS 1.2 or later. With `client_ca_file`, a client must show a certificate that it signed."""
    served = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    served.set_alpn_protocols(["http/1.1"])
    for path in (cert_file, key_file, client_ca_file):
        try:
            if path is not None:
                path.open("rb").close()
        except OSError as error:
            raise GatewayError(f"The TLS file {path} cannot be read: {error.strerror}.") from None
    try:
        # With no password given, OpenSSL would ask the terminal for one.
        served.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        cause = "are not a PEM certificate and its PEM private key, without a password"
        if getattr(error, "reason", None) == "KEY_VALUES_MISMATCH":
            cause = "do not belong together: the key is another certificate's"
        key = key_file or "the key that it should also hold"
        raise GatewayError(f"The TLS certificate {cert_file} and {key} {cause}.") from None
    if client_ca_file is not None:
        try:
            served.load_verify_locations(client_ca_file)
        except OSError:
            raise GatewayError(f"The TLS file {client_ca_file} holds no PEM certificate.") from None
        served.verify_mode = ssl.CERT_REQUIRED
    return served
