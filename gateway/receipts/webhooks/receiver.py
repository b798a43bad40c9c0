"""One POST to a webhook's URL, and what its answer says."""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import aiohttp
import standardwebhooks

from gateway.config import tls
from gateway.config.receipts import Webhook
from gateway.receipts.webhooks.outbox import Message

# These can be about one message's content. The others are about the URL or the receiver.
_REFUSALS = (400, 403, 409, 413, 415, 422)
_MAX_RETRY_AFTER_SECONDS = 3600  # so that one wrong header does not silence a webhook for days


@dataclass(frozen=True, slots=True)
class Failure:
    why: str  # never with the URL, which may be a secret, or with the answer, which may repeat it
    status: int | None = None
    retry_after_seconds: float = 0

    @property
    def asks_to_wait(self) -> bool:
        return self.status == 429 or self.retry_after_seconds > 0

    @property
    def is_refusal(self) -> bool:
        return self.status in _REFUSALS and not self.asks_to_wait


class Receiver:
    def __init__(self, hook: Webhook) -> None:
        self._hook = hook
        self._signers = [standardwebhooks.Webhook(secret) for secret in hook.secret]
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls.context(hook.ca_file)),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )

    async def post(self, message: Message) -> Failure | None:
        try:
            async with (
                asyncio.timeout(self._hook.timeout_seconds),
                self._session.post(
                    self._hook.url,
                    data=message.body,
                    headers=self._headers(message),
                    allow_redirects=False,
                ) as answer,
            ):
                status, retry_after = answer.status, answer.headers.get("retry-after", "")
        except TimeoutError:
            return Failure(f"no answer in {self._hook.timeout_seconds:g} s")
        except (aiohttp.ClientError, OSError) as error:
            refused = isinstance(error, OSError) and not isinstance(error, aiohttp.ClientSSLError)
            number = getattr(error, "errno", None) or 0
            return Failure(os.strerror(number) if refused and number > 0 else type(error).__name__)
        if 200 <= status < 300:
            return None
        seconds = min(_seconds(retry_after), _MAX_RETRY_AFTER_SECONDS)
        return Failure(f"HTTP {status}", status, seconds)

    async def close(self) -> None:
        await self._session.close()

    def _headers(self, message: Message) -> dict[str, str]:
        now = datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "user-agent": "effect-gateway",
            "webhook-id": message.id,
            "webhook-timestamp": str(int(now.timestamp())),
        }
        if signatures := [each.sign(message.id, now, message.body) for each in self._signers]:
            headers["webhook-signature"] = " ".join(signatures)
        return headers


def _seconds(retry_after: str) -> float:
    """It is a number of seconds, or a date."""
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        at = parsedate_to_datetime(retry_after)
        return max((at.replace(tzinfo=at.tzinfo or UTC) - datetime.now(UTC)).total_seconds(), 0)
    return 0
