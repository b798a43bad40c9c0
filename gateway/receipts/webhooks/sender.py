"""Delivering receipts to a webhook: in order, and at least once or else skipped on record.

A status alone does not show whether a receiver refuses one message or all of them. So a message is
skipped only if it was refused, a later one was then accepted, and it was refused once more.
"""

import asyncio
import logging
import random
import secrets
import time
from contextlib import suppress

from gateway.config.settings import Config
from gateway.model import receipts
from gateway.model.problems import Problem
from gateway.model.receipts import Type
from gateway.receipts.leaves import Entry
from gateway.receipts.webhooks import slack
from gateway.receipts.webhooks.outbox import Message, Outbox
from gateway.receipts.webhooks.receiver import Failure, Receiver
from gateway.store import effects, log_head, webhooks
from gateway.store.postgres.database import Database
from gateway.store.postgres.errors import StoreError

log = logging.getLogger(__name__)

# Past a delivery's timeout, the time to record it before another replica may take over.
_MARGIN_SECONDS = 2
# Until a message has failed so often, nothing is sent ahead of it.
_FAILURES_IN_ORDER = 3
# A receiver that refuses so many in a row is taken to refuse everything.
_MAX_TRIED_AHEAD = 128
_LAST_POST_SECONDS = 5


class _CursorLost(Exception):
    """An operator has moved it, another process holds it, or we are letting it go."""


class WebhookSender:
    """Every replica runs one for each webhook. Whichever holds the cursor delivers."""

    def __init__(self, name: str, config: Config, database: Database) -> None:
        self.name, self._hook, self._database = name, config.webhooks[name], database
        self._id = secrets.token_hex(8)
        self._outbox, self._receiver = Outbox(config, self._hook, database), Receiver(self._hook)
        self._interval_seconds = slack.INTERVAL_SECONDS if self._hook.format == "slack" else 0
        self._next_post, self._is_stopping = 0.0, False
        self._round: asyncio.Task[bool] | None = None
        # The cursor as the database has it, and as it will be at our next write.
        self._stored = self._done = self._failures = 0

    async def start(self) -> None:
        """Before anything is served, so that a new webhook misses nothing from then on."""
        async with self._database.transaction() as tx:
            head = await log_head.read(tx)
            size = head.signed_size if head and self._hook.start == "now" else 0
            await webhooks.create(tx, self.name, size - 1)
            await webhooks.end_back_off(tx, self.name)  # its settings may have been mended

    async def run_once(self) -> bool:
        """True where more is waiting. Once cancelled, it still records the message under way."""
        self._round = asyncio.create_task(self._deliver())
        try:
            return await asyncio.shield(self._round)
        except asyncio.CancelledError:
            self._is_stopping = True
            raise

    async def _deliver(self) -> bool:
        async with self._database.transaction() as tx:
            cursor = await webhooks.read(tx, self.name)
            if cursor is None or (cursor.free_at > tx.now and cursor.holder != self._id):
                return False
        self._stored = self._done = cursor.after
        self._failures = cursor.failures
        # A problem means that nothing is signed yet, or not as far as the cursor.
        with suppress(_CursorLost, Problem):
            if cursor.resend is not None:
                await self._resend(cursor.resend)
                return True
            return await self._deliver_page()
        return False

    async def close(self) -> None:
        if self._round is not None:
            with suppress(StoreError, TimeoutError):
                await asyncio.wait_for(self._round, _LAST_POST_SECONDS)
        await self._receiver.close()
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(1), self._database.transaction() as tx:
                await webhooks.let_go(tx, self.name, self._id)

    async def _deliver_page(self) -> bool:
        page = await self._outbox.page(self._done)
        for entry in page.entries:
            message = await self._outbox.message(entry)
            if message and (failure := await self._post(message)):
                if failure.is_refusal and self._failures + 1 >= _FAILURES_IN_ORDER:
                    return await self._try_ahead(entry, failure)
                return await self._back_off(entry, failure)
            self._done = entry.fields["index"]
        self._done = page.next
        if self._done > self._stored:
            await self._hold(0)
        return page.more

    async def _try_ahead(self, stuck: Entry, refusal: Failure) -> bool:
        """Look for a later message that the receiver accepts. Each round looks twice as far."""
        limit = min(2 ** min(self._failures + 1 - _FAILURES_IN_ORDER, 30), _MAX_TRIED_AHEAD)
        refused, after, more = [stuck], stuck.fields["index"], True
        while more:
            page = await self._outbox.page(after)
            after, more = page.next, page.more
            for entry in page.entries:
                if (message := await self._outbox.message(entry)) is None:
                    continue
                if (failure := await self._post(message)) is None:
                    return await self._skip_if_refused(refused, entry)
                if failure.asks_to_wait:
                    return await self._back_off(stuck, failure)
                refused.append(entry)
                if not failure.is_refusal or len(refused) > limit:
                    return await self._back_off(stuck, refusal)
        return await self._back_off(stuck, refusal)

    async def _skip_if_refused(self, refused: list[Entry], accepted: Entry) -> bool:
        """Each gets one more try, since the receiver may only just have been mended."""
        for entry in refused:
            message = await self._outbox.message(entry)
            if message and (failure := await self._post(message)):
                if not failure.is_refusal:
                    return await self._back_off(entry, failure)
                await self._skip(entry, failure)
            self._done = entry.fields["index"]
        self._done = accepted.fields["index"]
        await self._hold(0)
        return True

    async def _skip(self, entry: Entry, failure: Failure) -> None:
        index, seconds = entry.fields["index"], _MARGIN_SECONDS
        async with self._database.transaction() as tx:
            if not await webhooks.advance(tx, self.name, self._stored, index, self._id, seconds):
                raise _CursorLost
            await webhooks.skip(tx, self.name, index, failure.why)
            # Or a receiver that refuses these too would be sent one after another for ever.
            if entry.fields["type"] != Type.WEBHOOK_SKIPPED:
                facts = {"webhook": self.name, "receipt": index, "status": failure.status}
                skipped = receipts.receipt(Type.WEBHOOK_SKIPPED, tx.now, None, None, **facts)
                await effects.write(tx, [], [skipped])
        self._stored, self._failures = index, 0
        log.error(
            "webhook %s: skipped receipt %d, which was refused with %s while a later one was "
            "accepted. `effect-gateway webhooks resend %s` tries it again",
            *(self.name, index, failure.why, self.name),
        )

    async def _resend(self, index: int) -> None:
        """One try, so that a message which fails again holds nothing up."""
        message = await self._outbox.message(await self._outbox.entry(index))
        failure = await self._post(message) if message else None
        pause_seconds = self._pause_seconds(failure) if failure and failure.asks_to_wait else 0
        async with self._database.transaction() as tx:
            await webhooks.let_go(tx, self.name, self._id, pause_seconds)
            if failure is None:
                await webhooks.unskip(tx, self.name, index)
            elif not failure.asks_to_wait:
                await webhooks.skip(tx, self.name, index, failure.why)
        if failure is not None:
            log.warning("webhook %s: receipt %d, sent again: %s", self.name, index, failure.why)

    async def _post(self, message: Message) -> Failure | None:
        pause_seconds = max(self._next_post - time.monotonic(), 0)
        await self._hold(pause_seconds + self._hook.timeout_seconds + _MARGIN_SECONDS)
        await asyncio.sleep(pause_seconds)
        if self._is_stopping:
            raise _CursorLost
        self._next_post = time.monotonic() + self._interval_seconds
        return await self._receiver.post(message)

    async def _hold(self, seconds: float) -> None:
        """One write records the last delivery and holds the cursor for the next."""
        async with self._database.transaction() as tx:
            held = await webhooks.advance(
                tx, self.name, self._stored, self._done, self._id, seconds
            )
        if not held:
            raise _CursorLost
        if self._done > self._stored:
            self._stored, self._failures = self._done, 0

    async def _back_off(self, entry: Entry, failure: Failure) -> bool:
        """Always False: nothing more is sent for now."""
        seconds = self._pause_seconds(failure)
        error = f"receipt {entry.fields['index']}: {failure.why}"
        log.warning("webhook %s: %s; trying again in %.1f s", self.name, error, seconds)
        async with self._database.transaction() as tx:
            await webhooks.back_off(tx, self.name, self._id, seconds, error)
        return False

    def _pause_seconds(self, failure: Failure) -> float:
        doubled = self._hook.backoff_seconds * 2.0 ** min(self._failures, 30)
        own = min(doubled * random.uniform(0.8, 1), self._hook.max_backoff_seconds)
        return max(own, failure.retry_after_seconds)
