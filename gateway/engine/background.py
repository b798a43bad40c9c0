"""A background worker is a loop around a `run_once`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn

from gateway.store.postgres.errors import StoreError
from gateway.telemetry.repeats import is_news

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 1.0


class Job(NamedTuple):
    """What `repeat` is given."""

    name: str
    run_once: Callable[[], Awaitable[bool | None]]
    interval_seconds: float


async def repeat(
    name: str, run_once: Callable[[], Awaitable[bool | None]], interval_seconds: float
) -> NoReturn:
    """Run again at once while `run_once` says that work waits, and soon after a failure."""
    failures = 0
    while True:
        try:
            pause = 0.0 if await run_once() else interval_seconds
            if failures > 1:
                log.info("%s is working again", name)
            failures = 0
        except StoreError as error:
            failures += 1
            if failures == 2:  # one failure is often only a lost race for a row
                log.warning("%s is held up: %s", name, error)
            pause = min(_RETRY_SECONDS * failures, _MAX_RETRY_SECONDS, interval_seconds)
        except Exception as error:
            if is_news(name, type(error)):
                log.exception("%s failed", name)
            pause = max(interval_seconds, _MAX_RETRY_SECONDS)
        await asyncio.sleep(pause)
