"""An MCP request as the engine holds it: POST /NAME, with the tool's arguments as its body.

So keys, fingerprints, grants and policy treat it as any other request. The rest of the message
lies in one header that is stored and never bound.
"""

import re
from collections.abc import Callable
from typing import Self
from urllib.parse import quote, unquote

import msgspec
from msgspec import Raw, Struct

from gateway.model import jsonrpc
from gateway.model.effect import Effect
from gateway.model.jsonrpc import Members, Message
from gateway.model.memory import UNLIMITED, Space
from gateway.model.messages import JSON_HEADERS, Answer, Headers, Request, header

SESSION_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSION = "2026-07-28"
# A client of this revision does not name it on each request.
UNNAMED_VERSION = "2025-03-26"

VERSION_META = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_META = "io.modelcontextprotocol/clientCapabilities"

HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
URL_ELICITATION_REQUIRED = -32042

CALL = "tools/call"
# As `spelled`. It has no slash, so no tool's action is that of a method such as resources/read.
TOOL_NAME = re.compile(r"[A-Za-z0-9_.%-]{1,128}")
# The parameter that the header Mcp-Name repeats.
NAMED_BY = {CALL: "name", "prompts/get": "name", "resources/read": "uri"}

ENVELOPE_HEADER = "mcp-envelope"
_OWN_STATE = "effect-gateway/round-"


class Envelope(Struct, frozen=True):
    """What a request holds besides its name and arguments."""

    method: str
    version: str  # of the protocol, as its client spoke it
    params: Members  # `_meta`, and the answers that continue a call

    @classmethod
    def of(cls, request: Request) -> Self | None:
        stored = header(request.headers, ENVELOPE_HEADER)
        return msgspec.json.decode(stored, type=cls) if stored else None

    def around(self, name: str, arguments: bytes, headers: Headers = ()) -> Request:
        envelope = (ENVELOPE_HEADER, msgspec.json.encode(self).decode())
        return Request("POST", f"/{name}", "", (*JSON_HEADERS, *headers, envelope), arguments)

    def params_of(self, request: Request) -> Members:
        if self.method != CALL:
            return msgspec.json.decode(request.body, type=Members) | self.params
        params = {
            "name": jsonrpc.raw(name_of(request)),
            "arguments": Raw(request.body),
        } | self.params
        if (jsonrpc.member(params, "requestState", str) or "").startswith(_OWN_STATE):
            del params["requestState"]
        return params

    def answers(self, question: Members) -> bool:
        """Whether it continues from this `input_required` result, and not from an earlier one."""
        asked = jsonrpc.inner(question, "inputRequests")
        given = jsonrpc.inner(self.params, "inputResponses")
        state = jsonrpc.member(question, "requestState", str)
        same_state = state == jsonrpc.member(self.params, "requestState", str)
        return same_state and (not asked or not asked.keys().isdisjoint(given))


class McpSession(Struct, frozen=True):
    version: str
    upstream: str | None = None  # the server's own id for it
    offers: tuple[str, ...] = ()  # what a server on stdio may ask of this client


class McpClient(Struct, frozen=True):
    """The client that is waiting. The gateway has none when it acts by itself."""

    caller: str  # its principal: users share no session and no process
    session: McpSession
    request_id: jsonrpc.Id | None = None
    # Given what the server says before its response. False where that cannot reach the client.
    forward: Callable[[Message], bool] = lambda message: False
    space: Space = UNLIMITED  # for the server's answer
    user_name: str | None = None


def is_stateless(version: str) -> bool:
    return version not in SESSION_VERSIONS


def spelled(name: str) -> str:
    """A tool's name as it stands in an action, which grants match: `Mower%20Status`."""
    return quote(name, safe="", errors="surrogatepass").replace("~", "%7E")


def is_usable(name: str) -> bool:
    return name.isprintable() and bool(TOOL_NAME.fullmatch(spelled(name)))


def check_name(name: str) -> None:
    """Raises ValueError."""
    if not is_usable(unquote(name)):
        raise ValueError("the name of an MCP tool is printable, and 1 to 128 characters")


def name_of(request: Request) -> str:
    """The tool or the method, as its server knows it."""
    return unquote(request.path[1:])


def as_asked(question: Members, suspended: Effect) -> Members:
    """With a state of ours where it has none, so that no answer passes for the next round's."""
    if jsonrpc.member(question, "requestState", str) is not None:
        return question
    return question | {"requestState": jsonrpc.raw(f"{_OWN_STATE}{suspended.answer_revision}")}


def stored(response: Message, status: int = 200) -> Answer:
    """A response without its id, which is another on each replay."""
    body = {"result": response.result} if response.error is None else {"error": response.error}
    return Answer(status, JSON_HEADERS, msgspec.json.encode(body))


def response_in(body: bytes) -> Message | None:
    """The reverse of `stored`. None for what an operator or a look-up put in an answer's place."""
    message = jsonrpc.from_server(b'{"jsonrpc":"2.0",' + body.lstrip()[1:])
    return message if message and message.is_response else None
