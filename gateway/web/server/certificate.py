"""The certificate that the gateway serves. A renewed one is taken up without a restart."""

import logging
import ssl
import time
from contextlib import suppress

from gateway.config import tls
from gateway.config.settings import Server
from gateway.model.errors import GatewayError

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1


class Certificate:
    def __init__(self, settings: Server) -> None:
        self._settings = settings
        self._seen, self._looked_at = self._stamp(), time.monotonic()
        self.context = self._latest = self._load()
        # OpenSSL calls this at each handshake, whether or not the client names a host.
        self.context.sni_callback = self._choose

    def follow(self, settings: Server) -> None:
        """The next handshake looks at the files that these settings name."""
        self._settings, self._looked_at = settings, float("-inf")

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        if time.monotonic() - self._looked_at > _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            self._look()
        connection.context = self._latest

    def _look(self) -> None:
        if (stamp := self._stamp()) == self._seen:
            return
        self._seen = stamp
        try:
            self._latest = self._load()
            log.info("serving the renewed certificate")
        except GatewayError as error:  # such as between the writes of a certificate and its key
            log.warning("still serving the old certificate: %s", error)

    def _load(self) -> ssl.SSLContext:
        settings = self._settings
        assert settings.tls_cert_file is not None
        return tls.serving(
            settings.tls_cert_file, settings.tls_key_file, settings.tls_client_ca_file
        )

    def _stamp(self) -> list[tuple[int, int]]:
        settings, stamp = self._settings, []
        for path in (settings.tls_cert_file, settings.tls_key_file, settings.tls_client_ca_file):
            with suppress(OSError):
                if path is not None:
                    status = path.stat()
                    stamp.append((status.st_ino, status.st_ctime_ns))
        return stamp
