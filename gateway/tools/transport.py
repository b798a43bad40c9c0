"""aiohttp, set up to send a request once and to know whether any of it can have left."""

import ssl
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp.connector import Connection

from gateway.config import tls
from gateway.config.receipts import Webhook
from gateway.config.tools import HttpTool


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
