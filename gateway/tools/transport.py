"""aiohttp, set up to send a request once and to know whether any of it can have left."""

import asyncio
import ssl
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp.connector import Connection

from gateway.config import tls
from gateway.config.receipts import Webhook
from gateway.config.tools import HttpTool

_WAKING_SECONDS = 1


class Withheld(Exception):
    """The request was stopped with its connection open and nothing written."""


class SecondSend(Exception):
    """aiohttp lost the connection and would have sent the request again."""


@dataclass(slots=True)
class Passage:
    """One request's way to the tool."""

    may_send: Callable[[], bool]
    connected: bool = False  # from here on, the tool may have it


passage: ContextVar[Passage] = ContextVar("passage")


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        current = passage.get()
        # aiohttp silently repeats a PUT, DELETE or GET whose connection closed.
        if current.connected:
            raise SecondSend
        connection = await super().connect(*arguments, **options)
        if not current.may_send():
            connection.close()
            raise Withheld
        current.connected = True
        return connection


class until:
    """A timeout at a deadline on the monotonic clock.

    A process that was frozen past it first reads what has arrived meanwhile.
    """

    def __init__(self, deadline: float) -> None:
        self._deadline, self._timeout = deadline, asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._deadline - time.monotonic(), self._expire)

    async def __aexit__(self, *exception: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(*exception)

    def _expire(self) -> None:
        overslept = min(time.monotonic() - self._deadline, _WAKING_SECONDS)
        self._timeout.reschedule(asyncio.get_running_loop().time() + overslept)


def open_session(tool: HttpTool) -> aiohttp.ClientSession:
    keepalive: dict[str, Any] = {"force_close": True}
    if tool.keepalive_seconds:
        keepalive = {"keepalive_timeout": tool.keepalive_seconds}
    return aiohttp.ClientSession(
        connector=_Connector(limit=0, ssl=tls_context(tool), **keepalive),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
        timeout=aiohttp.ClientTimeout(),
        max_field_size=64 * 1024,
    )


def tls_context(tool: HttpTool | Webhook) -> ssl.SSLContext | bool:
    return tls.context(tool.ca_file)
