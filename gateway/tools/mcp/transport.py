"""What the two transports to an MCP server have in common."""

import secrets
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version
from typing import Protocol

from msgspec import Struct

from gateway.model import jsonrpc, mcp
from gateway.model.answers.mcp_results import UNREAD
from gateway.model.jsonrpc import Members, Message
from gateway.model.mcp import McpClient
from gateway.model.messages import Answer, Headers
from gateway.tools.http_client import BadResponse, SendState
from gateway.tools.redaction import Redactor, marked

CLIENT_INFO = {"name": "effect-gateway", "version": version("effect-gateway")}


class ServerReply(Struct, frozen=True):
    """What came back for one message."""

    status: int = 200
    response: Message | None = None
    body: bytes = b""  # where that is no response
    session: str | None = None  # the id that the server gave
    redacted: bool = False
    unread: bool = False  # the response is an error that does not name the request
    location: str = ""  # of a redirect
    in_session: bool = False  # the request named one

    @property
    def result(self) -> Members | None:
        return self.response.result if self.response else None

    @property
    def answer(self) -> Answer:
        """As it is stored."""
        if self.response is None:
            return Answer(self.status, (), self.body)
        stored = mcp.stored(self.response, self.status)
        headers = (*stored.headers, UNREAD) if self.unread else stored.headers
        return Answer(stored.status, marked(headers) if self.redacted else headers, stored.body)


class McpTransport(Protocol):
    """Its methods raise `http_client.FAULTS`."""

    async def ask(
        self, request: Message, client: McpClient, sending: SendState, headers: Headers = ()
    ) -> ServerReply:
        """Send a request once, and wait for its response."""

    async def tell(self, message: Message, client: McpClient, headers: Headers = ()) -> ServerReply:
        """Send a notification, or a response to the server's request."""

    async def listen(self, client: McpClient, opened: Callable[[], None]) -> ServerReply:
        """Pass on what the server says outside any request, for as long as it does."""

    async def end(self, client: McpClient) -> ServerReply:
        """End a session."""

    def own_session(
        self, caller: str, user: str | None, version: str | None
    ) -> AbstractAsyncContextManager[McpClient]:
        """A session of the gateway's own, in that revision or in any that the server speaks."""

    async def close(self) -> None: ...


def read_message(data: bytes, redactor: Redactor) -> tuple[Message | None, bool]:
    """Every message from a server is read here. Also says whether it held a credential."""
    clean = redactor.redact(data)
    return jsonrpc.from_server(clean), clean != data


def too_large(max_bytes: int) -> BadResponse:
    return BadResponse(f"it sent a message of over {max_bytes} bytes")


def new_id() -> str:
    """No client can guess it, and so none can cancel that request or answer in its place."""
    return f"effect-gateway-{secrets.token_hex(12)}"


def initialize(protocol_version: str, offers: tuple[str, ...] = ()) -> Message:
    params: Members = jsonrpc.raws(
        {
            "protocolVersion": protocol_version,
            "capabilities": {name: {} for name in offers},
            "clientInfo": CLIENT_INFO,
        }
    )
    return jsonrpc.request(new_id(), "initialize", params)


def discovery() -> Message:
    envelope = {mcp.VERSION_META: mcp.STATELESS_VERSION, mcp.CAPABILITIES_META: {}}
    return jsonrpc.request(new_id(), "server/discover", jsonrpc.raws({"_meta": envelope}))


INITIALIZED = Message("2.0", method="notifications/initialized")


def answer_without_client(request: Message) -> Message:
    """The response to a server's request that no client is there to answer."""
    if request.method == "ping":
        return jsonrpc.result(request.id, {})
    return jsonrpc.error(request.id, jsonrpc.INTERNAL_ERROR, "No client is there to answer.")
