"""A replica's share of the work on the log: its sequencer, and a sender for each webhook."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial

from gateway.admin import tools
from gateway.authority.access import Access
from gateway.config.settings import Config
from gateway.engine.background import Job
from gateway.model.changes.actions import Actor
from gateway.model.errors import GatewayError
from gateway.receipts.sequencer import LogRolledBack, Sequencer
from gateway.receipts.webhooks.sender import WebhookSender
from gateway.replica.parts import HeldParts
from gateway.store.postgres.database import Database
from gateway.store.postgres.endpoint import Endpoint

log = logging.getLogger(__name__)

_SENDER_CONNECTIONS = 2  # none is held during a delivery
_LAST_ROUND_SECONDS = 2


class ReceiptJobs:
    def __init__(self, access: Access, endpoint: Endpoint) -> None:
        self._access = access
        self.sequencer = Sequencer(Database(endpoint, 1, endpoint.deadline_seconds), access.config)
        self._of_senders = Database(endpoint, _SENDER_CONNECTIONS, endpoint.deadline_seconds)
        self.databases = [self.sequencer.database, self._of_senders]
        self._started = self._stopped_tools = False

    async def start(self) -> None:
        await self.sequencer.start()
        self._started = True

    def follow(self, access: Access) -> None:
        if access.config.tools.keys() - self._access.config.tools.keys():
            self._stopped_tools = False
        self._access = access
        self.sequencer.follow(access.config)

    def senders(self, config: Config, parts: HeldParts) -> list[WebhookSender]:
        return [
            parts.keep(
                f"the webhook {name}",
                config,  # its messages follow the masks and the tools too
                partial(WebhookSender, name, config, self._of_senders),
                in_use=lambda: False,  # only its job uses it
            )
            for name in config.webhooks
        ]

    def jobs(self, config: Config, senders: Sequence[WebhookSender]) -> list[Job]:
        seconds = config.receipts.interval_seconds
        return [
            *(Job(f"the webhook {each.name}", each.run_once, seconds) for each in senders),
            Job("the sequencer", self._sequence, seconds),
        ]

    async def _sequence(self) -> bool:
        behind = await self.sequencer.keep_up()
        # A database that has lost receipts has lost keys too. A pause stops every replica.
        if isinstance(self.sequencer.halted, LogRolledBack) and not self._stopped_tools:
            actor = Actor("gateway", "The database has lost receipts that were signed.")
            for tool in self._access.config.tools:
                await tools.pause(self._access, actor, tool)
            self._stopped_tools = True
        return behind

    async def close(self) -> None:
        """The last replica to stop leaves everything signed, if it can do so promptly."""
        try:
            async with asyncio.timeout(_LAST_ROUND_SECONDS):
                while self._started and await self.sequencer.run_once():
                    pass
        except (GatewayError, TimeoutError) as error:
            log.debug("the last receipts are left for the next sequencer: %s", error)


async def start_webhooks(config: Config, database: Database) -> None:
    """Give each new one its cursor."""
    for name in config.webhooks:
        sender = WebhookSender(name, config, database)
        try:
            await sender.start()
        finally:
            await sender.close()
