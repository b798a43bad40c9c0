"""A server on Streamable HTTP. A client's session is the server's own, so any replica serves it."""

import asyncio
import base64
import re
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

import httpx2
import msgspec
from msgspec.structs import replace

from gateway.model import jsonrpc, mcp
from gateway.model.changes.outcomes import EVIDENCE_BYTES
from gateway.model.jsonrpc import Message
from gateway.model.mcp import McpClient, McpSession
from gateway.model.memory import UNLIMITED, Space
from gateway.model.messages import JSON_HEADERS, Headers, Request, header
from gateway.tools import http_client
from gateway.tools.connections import ToolConnections
from gateway.tools.http_client import BadResponse, SendState
from gateway.tools.mcp import transport, wrong_url
from gateway.tools.mcp.transport import ServerReply
from gateway.tools.reader import Reader
from gateway.tools.redaction import NOTHING

_EVENTS = "text/event-stream"
_ACCEPT: Headers = (("accept", f"application/json, {_EVENTS}"), ("accept-encoding", "identity"))
_PLAIN_VALUE = re.compile(r"(?!=\?base64\?)[!-~]([ -~]*[!-~])?")
_RESUME_SECONDS = 1.0
_BACKGROUND_SECONDS = 2


class _Stream(msgspec.Struct):
    """Where an event stream has got to."""

    last_id: str = ""
    pause_seconds: float = _RESUME_SECONDS


class StreamableTransport:
    def __init__(self, connections: ToolConnections, max_message_bytes: int) -> None:
        self._connections, self._max_bytes = connections, max_message_bytes
        self._redactors = connections.redactors
        self._background: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await asyncio.gather(*self._background)
        await self._connections.close()

    async def ask(
        self, request: Message, client: McpClient, sending: SendState, headers: Headers = ()
    ) -> ServerReply:
        response = await self._open("POST", client, request, sending, headers)
        if not _streams(response):
            reply = await self._whole(response, request, client.space)
            return replace(reply, in_session=client.session.upstream is not None)
        session, stream = self._session(response), _Stream()
        while (found := await self._follow(response, client, stream, request)) is None:
            # A server may close a stream on purpose, for its client to come back to.
            if not stream.last_id or mcp.is_stateless(client.session.version):
                raise ConnectionResetError
            await asyncio.sleep(stream.pause_seconds)
            response = await self._open("GET", client, headers=(("last-event-id", stream.last_id),))
            if not _streams(response):
                response.close()
                raise ConnectionResetError
        return replace(found, session=session)

    async def tell(self, message: Message, client: McpClient, headers: Headers = ()) -> ServerReply:
        return await self._whole(await self._open("POST", client, message, headers=headers))

    async def listen(self, client: McpClient, opened: Callable[[], None]) -> ServerReply:
        response = await self._open("GET", client)
        if not _streams(response):
            return await self._whole(response)
        opened()
        await self._follow(response, client, _Stream())
        return ServerReply()

    async def end(self, client: McpClient) -> ServerReply:
        return await self._whole(await self._open("DELETE", client))

    @asynccontextmanager
    async def own_session(
        self, caller: str, user: str | None, version: str | None
    ) -> AsyncIterator[McpClient]:
        client_in = partial(McpClient, caller, user_name=user)
        if version is not None and mcp.is_stateless(version):
            yield client_in(McpSession(version))
            return
        handshake = transport.initialize(version or mcp.SESSION_VERSIONS[-1])
        reply = await self.ask(handshake, client_in(McpSession("")), SendState())
        agreed = jsonrpc.member(reply.result, "protocolVersion", str) or ""
        if agreed in mcp.SESSION_VERSIONS:
            client = client_in(McpSession(agreed, reply.session))
        elif version is None and reply.response is not None:
            # It speaks MCP, but has no sessions.
            yield client_in(McpSession(mcp.STATELESS_VERSION))
            return
        else:
            raise await wrong_url.cause(reply, self._connections) or BadResponse(
                f"it answered {reply.status} to initialize, and opened no session"
            )
        try:
            await self.tell(transport.INITIALIZED, client)
            yield client
        finally:
            if client.session.upstream is not None:
                self._in_background(self.end(client))

    async def _open(
        self,
        method: str,
        client: McpClient,
        message: Message | None = None,
        sending: SendState | None = None,
        headers: Headers = (),
    ) -> http_client.Response:
        session = client.session
        added = [*_ACCEPT, *(JSON_HEADERS if message else ())]
        if session.version:
            added.append(("mcp-protocol-version", session.version))
        if session.upstream is not None:
            added.append(("mcp-session-id", session.upstream))
        # Made from the body, so that nothing behind the gateway can be told two things.
        if message and message.method and session.version and mcp.is_stateless(session.version):
            added.append(("mcp-method", message.method))
            if name := jsonrpc.member(message.params, mcp.NAMED_BY.get(message.method, ""), str):
                added.append(("mcp-name", _header_value(name)))
        request = Request(method, "", "", headers, message.encode() if message else b"")
        return await self._connections.open(
            request, tuple(added), sending or SendState(), client.user_name
        )

    async def _whole(
        self,
        response: http_client.Response,
        request: Message | None = None,
        space: Space = UNLIMITED,
    ) -> ServerReply:
        session = self._session(response)
        answer, rest = await _reader(response).receive(self._max_bytes, space)
        if rest is not None:
            rest.close()
            raise transport.too_large(self._max_bytes)
        status = answer.status
        message, redacted = transport.read_message(answer.body, self._redactors.successes)
        # A message that was turned away unread gets an error with no id, or with a made-up one.
        if message and message.is_response and (status >= 400 or _answers(message, request)):
            unread = not _answers(message, request)
            return ServerReply(status, message, session=session, redacted=redacted, unread=unread)
        body = self._redactors.failures.redact(answer.body)[: EVIDENCE_BYTES * 2]
        location = header(self._redactors.failures.headers(answer.headers), "location")
        return ServerReply(status, body=body, location=location)

    def _session(self, response: http_client.Response) -> str | None:
        """Its client gets the id, and the server must get it back unchanged."""
        session = response.head.headers.get("mcp-session-id")
        given = (session or "").encode(errors="surrogateescape")
        if self._redactors.successes.redact(given) != given:
            response.close()
            raise BadResponse("its session id holds its credential")
        return session

    async def _follow(
        self,
        response: http_client.Response,
        client: McpClient,
        stream: _Stream,
        request: Message | None = None,
    ) -> ServerReply | None:
        """Pass events on until the response to `request`. None where the stream ends first."""
        size = 0

        async def pieces() -> AsyncIterator[bytes]:
            nonlocal size
            async for piece in _reader(response).pieces():
                size += len(piece)
                await client.space.grow_to(2 * min(size, self._max_bytes))  # as bytes and as text
                yield piece

        try:
            async with aclosing(aiter(self._events(pieces()))) as events:
                async for event in events:
                    if wrong_url.shows_old_transport(event.event, request):
                        raise wrong_url.OldTransport
                    if event.id.isascii() and event.id.isprintable():
                        stream.last_id = event.id
                    if event.retry is not None:
                        stream.pause_seconds = min(max(event.retry, 50), 60_000) / 1000
                    message, redacted = transport.read_message(
                        event.data.encode(), self._redactors.successes
                    )
                    if event.event != "message":
                        message = None
                    if message and _answers(message, request):
                        self._in_background(_read_to_the_end(response))
                        return ServerReply(200, message, redacted=redacted)
                    if (
                        message
                        and message.method
                        and not client.forward(message)
                        and message.is_request
                    ):
                        await self.tell(transport.answer_without_client(message), client)
                    del event, message
                    size = 0
                    client.space.clear()
        except httpx2.SSEError:
            response.close()
            raise transport.too_large(self._max_bytes) from None
        except (TimeoutError, wrong_url.OldTransport):
            response.close()
            raise
        except http_client.FAULTS:
            pass
        except BaseException:
            response.close()
            raise
        response.close()
        return None

    def _events(self, pieces: AsyncIterator[bytes]) -> Any:
        parsed = httpx2.Response(
            200,
            headers={"content-type": _EVENTS},
            content=pieces,
            request=httpx2.Request("GET", "/"),
        )
        return httpx2.EventSource(parsed, self._max_bytes)

    def _in_background(self, work: Coroutine[Any, Any, object]) -> None:
        """No outcome waits for this, or depends on it."""

        async def briefly() -> None:
            with suppress(*http_client.FAULTS):
                await asyncio.wait_for(work, _BACKGROUND_SECONDS)

        task = asyncio.create_task(briefly())
        self._background.add(task)
        task.add_done_callback(self._background.discard)


def _reader(response: http_client.Response) -> Reader:
    """Credentials are taken out of each message, so that the one that changed can be marked."""
    return Reader.of(response, NOTHING, decode=True)


async def _read_to_the_end(response: http_client.Response) -> None:
    """So that its connection can be used again."""
    try:
        await response.body.wait_eof()
        response.body.read_nowait()
    finally:
        response.close()


def _streams(response: http_client.Response) -> bool:
    declared = response.head.headers.get("content-type", "")
    return response.head.code == 200 and declared.lower().startswith(_EVENTS)


def _answers(message: Message, request: Message | None) -> bool:
    return request is not None and message.is_response and message.id == request.id


def _header_value(text: str) -> str:
    if _PLAIN_VALUE.fullmatch(text):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="
