"""What a process keeps through every reload. It reads only settings that take a restart."""

import asyncio
import time

from gateway.authority import access
from gateway.config.remote import RemoteTool
from gateway.config.settings import Config
from gateway.engine.lease import Lease
from gateway.engine.mcp.sessions import Sessions
from gateway.engine.payloads import Payloads
from gateway.engine.revoked_tokens import RevokedTokenCheck
from gateway.engine.settle import Settler
from gateway.engine.waiters import Waiters
from gateway.model.effect import Recovery
from gateway.model.key_secret import KeySecret
from gateway.replica.disk_check import DiskCheck
from gateway.replica.parts import OpenParts
from gateway.replica.receipt_jobs import ReceiptJobs
from gateway.store.postgres.database import Database
from gateway.store.postgres.endpoint import Endpoint

# Pools connect on demand. The request path's batches are few, so it rarely uses more than three.
_REQUEST_CONNECTIONS = 12
_BACKGROUND_CONNECTIONS = 3


class Lasting:
    def __init__(self, config: Config, endpoint: Endpoint, name: str, secret: KeySecret) -> None:
        self.name, self.secret = name, secret
        self.draining = False
        self.closing = asyncio.Event()
        self.parts = OpenParts()
        self.former_receivers = FormerReceivers()

        # Waiting for the authority lock can use up a pool, so recovery and the API have their own.
        self.database = Database(endpoint, _REQUEST_CONNECTIONS, endpoint.deadline_seconds)
        self.background = Database(endpoint, _BACKGROUND_CONNECTIONS, endpoint.deadline_seconds)
        self.of_api = Database(endpoint, access.CONNECTIONS)
        self.receipt_jobs = ReceiptJobs(access.Access(config, self.of_api), endpoint)
        self.databases = [self.database, self.background, self.of_api, *self.receipt_jobs.databases]
        self.lease = Lease(endpoint, config.server.lease_seconds, self.databases)
        self.disk = DiskCheck(self.background, self.databases)

        seconds = config.server.database_timeout_seconds
        self.revoked_tokens = RevokedTokenCheck(self.database, self.lease, seconds)
        self.payloads = Payloads(self.database, seconds)
        self.waiters = Waiters(self.database)
        self.settler = Settler(self.database, self.waiters)
        self.sessions = Sessions(self.database, self.waiters)


class FormerReceivers:
    """Receiver tools as they were before a reload, for as long as their attempts can run.

    Such an attempt may ask any process for its permit, also one with no call of its own left.
    """

    def __init__(self) -> None:
        self._until: list[tuple[float, str, RemoteTool]] = []

    def add(self, config: Config, name: str) -> None:
        tool, now = config.tools[name], time.monotonic()
        self._until = [each for each in self._until if each[0] > now]
        seconds = [
            e.timeout_seconds for e in tool.terms.values() if e.recovery is Recovery.RECEIVER
        ]
        if seconds and isinstance(tool, RemoteTool):
            # A call that has only begun to arrive is still to be read and admitted.
            before = config.limits.request_seconds + config.server.database_timeout_seconds
            self._until.append((now + before + max(seconds), name, tool))

    def named(self, name: str) -> list[RemoteTool]:
        now = time.monotonic()
        return [tool for until, called, tool in self._until if called == name and until > now]
