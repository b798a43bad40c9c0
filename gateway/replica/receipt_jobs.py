"""A replica's share of the work on the log: its sequencer, and a sender for each webhook."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, NoReturn

from gateway.admin import tools
from gateway.authority.access import Access
from gateway.engine import background
from gateway.model.changes.actions import Actor
from gateway.model.errors import GatewayError
from gateway.receipts.sequencer import LogRolledBack, Sequencer
from gateway.receipts.webhooks.sender import WebhookSender
from gateway.store.postgres.database import Database
from gateway.store.postgres.endpoint import Endpoint

log = logging.getLogger(__name__)

_SENDER_CONNECTIONS = 2  # none is held during a delivery
_LAST_ROUND_SECONDS = 2


class ReceiptJobs:
    def __init__(self, access: Access, endpoint: Endpoint) -> None:
        self._access, config = access, access.config
        self._interval_seconds = config.receipts.interval_seconds
        self.sequencer = Sequencer(Database(endpoint, 1, endpoint.deadline_seconds), config)
        of_senders = Database(endpoint, _SENDER_CONNECTIONS, endpoint.deadline_seconds)
        self.databases = [self.sequencer.database, of_senders]
        self._senders = [WebhookSender(name, config, of_senders) for name in config.webhooks]
        self._started = self._stopped_tools = False

    async def start(self) -> None:
        await self.sequencer.start()
        for sender in self._senders:
            await sender.start()
        self._started = True

    def loops(self) -> list[Coroutine[Any, Any, NoReturn]]:
        rounds = {f"the webhook {each.name}": each.run_once for each in self._senders}
        return [
            background.repeat(name, run_once, self._interval_seconds)
            for name, run_once in (rounds | {"the sequencer": self._sequence}).items()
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
        await asyncio.gather(*(sender.close() for sender in self._senders))
        try:
            async with asyncio.timeout(_LAST_ROUND_SECONDS):
                while self._started and await self.sequencer.run_once():
                    pass
        except (GatewayError, TimeoutError) as error:
            log.debug("the last receipts are left for the next sequencer: %s", error)
