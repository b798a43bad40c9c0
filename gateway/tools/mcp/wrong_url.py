"""Telling why a tool's `url` is no Streamable HTTP endpoint, and what to write instead."""

import asyncio
import math
import re
import time
from contextlib import suppress
from urllib.parse import urljoin

from gateway.model.jsonrpc import Message
from gateway.model.messages import Request
from gateway.tools import http_client
from gateway.tools.connections import ToolConnections
from gateway.tools.http_client import BadResponse, SendState
from gateway.tools.mcp.transport import ServerReply

_OLD_FIRST_EVENT = "endpoint"
_OPENING = ("initialize", "server/discover")
_LOOK_SECONDS = 2
_LOOK_BYTES = 4096
_MAX_URL_LENGTH = 300
_LISTEN = (("accept", "text/event-stream"), ("accept-encoding", "identity"))
_EVENT = re.compile(rb"(?:^|[\r\n])event: ?(\S*)[\r\n]")


class OldTransport(BadResponse):
    def __init__(self) -> None:
        super().__init__(
            "it speaks MCP's old HTTP+SSE transport, and the gateway needs Streamable HTTP. Set "
            "`url` to the server's Streamable HTTP endpoint, which is often /mcp. If it has none, "
            "use a `command` that bridges it to stdio"
        )


def shows_old_transport(event: str, request: Message | None) -> bool:
    """Some old servers open their stream for a POST too, and never answer it."""
    return event == _OLD_FIRST_EVENT and request is not None and request.method in _OPENING


async def cause(
    reply: ServerReply, connections: ToolConnections, deadline: float = math.inf
) -> BadResponse | None:
    """None where the address may be right."""
    if reply.response is not None:
        return None
    if 300 <= reply.status < 400:
        return BadResponse(_redirect(reply, connections))
    # In a session, a 404 says that the session has ended.
    if reply.status in (404, 405) and not reply.in_session:
        with suppress(*http_client.FAULTS):
            async with asyncio.timeout(min(_LOOK_SECONDS, deadline - time.monotonic())):
                if await _first_event(connections) == _OLD_FIRST_EVENT:
                    return OldTransport()
    return None


def _redirect(reply: ServerReply, connections: ToolConnections) -> str:
    url, target = connections.tool.url, ""
    with suppress(ValueError):
        target = re.split("[?#]", urljoin(url, reply.location))[0] if reply.location else ""
    shown = connections.redactors.failures.redact(target.encode()).decode(errors="replace")
    fix = "Set `url` to the endpoint itself"
    if target == f"{url}/":
        fix = "Add a slash to the end of `url`"
    elif f"{target}/" == url:
        fix = "Take the slash off the end of `url`"
    elif target and target != url and shown.isprintable():
        fix = f"If {shown[:_MAX_URL_LENGTH]} is its endpoint, set `url` to that"
    return f"it answered {reply.status}, and redirects are not followed. {fix}"


async def _first_event(connections: ToolConnections) -> str | None:
    """As the protocol tells clients to find an old server."""
    response = await connections.open(Request("GET", "", "", (), b""), _LISTEN, SendState(), None)
    try:
        start = b""
        while response.head.code == 200 and len(start) < _LOOK_BYTES:
            if not (piece := await response.body.readany()):
                break
            if event := _EVENT.search(start := start + piece):
                return event[1].decode(errors="replace")
        return None
    finally:
        response.close()
