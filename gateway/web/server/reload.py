"""A reload, in two steps: every process prepares for the new file, and then all move or none.

The process that was started decides: the only one, or the workers' parent.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Protocol

from gateway.authority.access import Access
from gateway.check import serving
from gateway.model.changes.actions import Actor
from gateway.model.errors import GatewayError
from gateway.store.postgres.database import Database
from gateway.store.postgres.endpoint import Endpoint
from gateway.telemetry import metrics
from gateway.web.server import listeners
from gateway.web.server.config_file import ConfigFile, Version
from gateway.web.server.hangups import Hangups
from gateway.web.server.listeners import Listener

log = logging.getLogger(__name__)

# For a database or a worker that hangs. Meanwhile a parent starts no worker again.
_PATIENCE_SECONDS = 30
WATCH_SECONDS = 0.5
# What a watched file lacks may yet come: the database, or a secret that is mounted later.
_RETRY_SECONDS = 10


class Replicas(Protocol):
    """This process's own, or the workers."""

    async def prepare(self, version: Version, ports: Sequence[Listener]) -> None: ...

    async def commit(self) -> None: ...

    async def abort(self) -> None:
        """Also after a `prepare` that failed."""


class Reloader:
    def __init__(
        self,
        file: ConfigFile,
        version: Version,
        ports: Sequence[Listener],
        endpoint: Endpoint,
        actor: Actor,
        hangups: Hangups,
        watches: bool,
    ) -> None:
        self.file, self.version, self.ports, self.endpoint = file, version, ports, endpoint
        self._actor, self._hangups, self._watches = actor, hangups, watches
        self._seen, self._look_at = version.digest, 0.0
        self._refusal: str | None = None
        self._retry_at = 0.0

    def is_due(self) -> bool:
        if self._hangups.take():
            self._refusal = None  # whoever asks is answered, even with the same words
            return True
        if not self._watches or (now := time.monotonic()) < self._look_at:
            return False
        before, self._seen, self._look_at = self._seen, self.file.digest(), now + WATCH_SECONDS
        if self._seen != before:  # it may be half written, so it must stay the same for one look
            self._refusal, self._retry_at = None, 0
            return False
        is_settled = self._seen == self.version.digest and not metrics.RELOAD_REFUSED.is_set
        return not is_settled and now >= self._retry_at

    async def run_once(self, replicas: Replicas) -> None:
        try:
            version, ports = await self._prepare(replicas)
        except Exception as error:
            return self._refuse(error)
        before, self.version, self.ports = self.ports, version, ports
        listeners.close(before, but=ports)
        await replicas.commit()
        metrics.RELOAD_REFUSED.set(False)
        self.announce([each for each in ports if each not in before])
        log.info("reloaded %s: sha256 %s", self.file.path, version.digest)
        return None

    def announce(self, ports: Sequence[Listener]) -> None:
        scheme = "https" if self.version.config.server.tls_cert_file else "http"
        for each in ports:
            what = f"serving the tool {each.tool}" if each.tool else "listening"
            log.info("%s on %s://%s", what, scheme, each.address)

    async def _prepare(self, replicas: Replicas) -> tuple[Version, list[Listener]]:
        async with AsyncExitStack() as undo:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    version = await asyncio.to_thread(self.file.read)
                    self.file.require_no_restart(self.version.config.server, version.config.server)
                    ports = listeners.rebound(self.ports, version.config)
                    undo.callback(listeners.close, ports, but=self.ports)
                    undo.push_async_callback(replicas.abort)
                    await replicas.prepare(version, ports)
                    await self._accept(version)
            except TimeoutError:
                detail = f"The database or a worker did not answer in {_PATIENCE_SECONDS} seconds."
                raise GatewayError(detail) from None
            undo.pop_all()
        return version, ports

    async def _accept(self, version: Version) -> None:
        """--confirm-key-change was given for the file at the start, and not for this one."""
        database = Database(self.endpoint, 2)
        try:
            await serving.accept(Access(version.config, database), self._actor)
        finally:
            await database.close()

    def _refuse(self, error: Exception) -> None:
        metrics.RELOAD_REFUSED.set(True)
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        if (why := " ".join(str(error).split())) != self._refusal:
            self._refusal, unforeseen = why, not isinstance(error, GatewayError)
            log.error(
                "not reloaded, so sha256 %s stays: %s",
                self.version.digest,
                why,
                exc_info=error if unforeseen else None,
            )
