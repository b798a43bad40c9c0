"""Carrying a call to an MCP server: in its client's session, or alone where no client waits."""

import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from datetime import datetime
from math import inf
from typing import Any

from aiohttp import ClientConnectorError
from msgspec.structs import replace

from effect_client.protocol import mcp_meta, tickets
from effect_client.protocol.tickets import ReceiverOutcome
from gateway.config.mcp import McpTool
from gateway.engine.capacity import Slot
from gateway.engine.carriers.answers import answered, probed
from gateway.engine.carriers.interface import Attempt, AttemptResult
from gateway.model import jsonrpc, mcp
from gateway.model.answers import mcp_results
from gateway.model.call import Call
from gateway.model.changes.outcomes import NOT_SENT, Outcome
from gateway.model.effect import Effect
from gateway.model.jsonrpc import Members, Message
from gateway.model.mcp import Envelope, McpClient
from gateway.model.memory import UNLIMITED, Space
from gateway.model.messages import JSON_HEADERS, Answer, Headers, Request, header
from gateway.model.probes import LookUp
from gateway.model.problems import Code, Problem
from gateway.model.states import Grounds, State
from gateway.store.mcp_mailbox import Mailbox
from gateway.telemetry import trace_context
from gateway.tools import http_client
from gateway.tools.connections import ToolConnections
from gateway.tools.faults import lost
from gateway.tools.http_client import BadResponse, SendState
from gateway.tools.mcp import transport, wrong_url
from gateway.tools.mcp.transport import McpTransport, ServerReply
from gateway.tools.redaction import Redactors
from gateway.tools.responses import BodyStream, once

log = logging.getLogger(__name__)

# A result must be read whole to know what it says, even where it is too large to store.
_UNSTORED_FACTOR = 4
_MAX_PAGES = 100


class McpCarrier:
    def __init__(
        self, name: str, tool: McpTool, max_answer_bytes: int, mailbox: Mailbox | None = None
    ) -> None:
        self._name, self.tool, self._max_answer_bytes = name, tool, max_answer_bytes
        self.redactors = Redactors(tool.credentials)
        max_message_bytes = _UNSTORED_FACTOR * max_answer_bytes
        self.transport: McpTransport
        self._connections: ToolConnections | None = None
        # Each takes long to import.
        if tool.command:
            from gateway.tools.mcp.stdio import StdioTransport

            self.transport = StdioTransport(name, tool, max_message_bytes, self.redactors, mailbox)
        else:
            from gateway.tools.mcp.streamable import StreamableTransport

            self._connections = ToolConnections(name, tool, self.redactors)
            self.transport = StreamableTransport(self._connections, max_message_bytes)

    async def close(self) -> None:
        await self.transport.close()

    async def attempt(self, attempt: Attempt) -> AttemptResult:
        request, effect, deadline = attempt.request, attempt.effect, attempt.deadline
        client, space = attempt.call.client if attempt.call else None, attempt.slot.answer
        meta = {mcp_meta.KEY: attempt.key} if attempt.key else {}
        meta |= {mcp_meta.EFFECT_ID: effect.id, **trace_context()}
        if ticket := header(request.headers, tickets.TICKET_HEADER):
            meta |= {mcp_meta.TICKET: ticket, mcp_meta.ARGUMENTS: request.body.decode()}
        added = attempt.marks(self.tool.key_header)
        sending = attempt.sending()
        try:
            async with http_client.until(deadline, space):
                if self._connections and client is None:  # or opening a session would wait for it
                    await self._connections.prepare(sending)
                reply = await self._call(effect, client, request, sending, space, meta, added)
        except http_client.NotSent:
            return AttemptResult(NOT_SENT)
        except http_client.FAULTS as error:
            return AttemptResult(lost(self._name, error, sending))

        result = reply.result
        marks = jsonrpc.inner(result, "_meta")
        receiver_outcome = jsonrpc.member(marks, mcp_meta.OUTCOME, str) if ticket else None
        if receiver_outcome == ReceiverOutcome.REFUSED and result and "structuredContent" in result:
            refusal = Answer(403, JSON_HEADERS, bytes(result["structuredContent"]))
            refusal = self.redactors.failures.answer(refusal)
            return AttemptResult(
                Outcome(State.RELEASED, Grounds.TOOL_ANSWERED, refusal),
                receiver_outcome=receiver_outcome,
            )
        outcome = await answered(self.tool, effect, answer := reply.answer, self._max_answer_bytes)
        if outcome.state is State.RELEASED and (cause := await self._wrong_url(reply, deadline)):
            return AttemptResult(lost(self._name, cause, SendState()))
        if outcome.state not in (State.SUCCEEDED, State.SUSPENDED):
            answer = self.redactors.failures.answer(answer)
        kept = answer.start(self._max_answer_bytes)
        rest = None if kept.whole else BodyStream(once(answer.body[len(kept.body) :]), lambda: None)
        if outcome.state is State.RELEASED and mcp_results.has_forgotten(reply.response):
            outcome = replace(outcome, grounds=Grounds.LAPSED)
        replayed = bool(jsonrpc.member(marks, mcp_meta.REPLAYED, bool))
        outcome = replace(outcome, answer=kept, replayed=replayed, final=replayed)
        guards_all = jsonrpc.member(marks, mcp_meta.GUARD, str) == tickets.GUARDS_ALL
        return AttemptResult(outcome, rest, receiver_outcome, guards_all)

    async def read(self, call: Call, slot: Slot) -> tuple[Answer, BodyStream | None]:
        assert call.client is not None
        envelope = Envelope.of(call.request)
        assert envelope is not None
        assert call.client.request_id is not None
        message = jsonrpc.request(
            call.client.request_id, envelope.method, envelope.params_of(call.request)
        )
        passed = _passed(call.request.headers)
        return await self.relay(message, call.client, passed, call.terms.timeout_seconds), None

    async def relay(
        self, request: Message, client: McpClient, passed: Headers, seconds: float
    ) -> Answer:
        """A request that is no effect. A session that the server opens is in the headers."""
        endless = request.method == "subscriptions/listen"
        async with self.reaching(None if endless else seconds, client.space):
            reply = await self.transport.ask(request, client, SendState(), passed)
            if cause := await self._wrong_url(reply):
                raise cause
        answer, result = reply.answer, reply.result
        if result is None or mcp_results.is_error(result):
            return self.redactors.failures.answer(answer)
        return replace(answer, headers=(*answer.headers, ("mcp-session-id", reply.session or "")))

    @asynccontextmanager
    async def reaching(
        self, seconds: float | None, space: Space = UNLIMITED
    ) -> AsyncIterator[None]:
        """For what can simply be tried again."""
        try:
            async with (
                http_client.until(time.monotonic() + seconds, space) if seconds else nullcontext()
            ):
                yield
        except http_client.FAULTS as error:
            connected = not isinstance(error, ClientConnectorError | BadResponse)
            note = lost(self._name, error, SendState(connected=connected)).note
            raise Problem(Code.TOOL_UNREACHABLE, f"{note} Try again.") from None

    async def look_up(
        self, effect: Effect, probe: LookUp | None, slot: Slot, now: datetime
    ) -> Outcome | None:
        assert probe is not None
        sending, space, seconds = SendState(), slot.answer, effect.terms.timeout_seconds
        try:
            async with (
                http_client.until(time.monotonic() + seconds, space),
                self.transport.own_session(effect.principal, effect.user_name, None) as client,
            ):
                added = await self._mirrored(probe.request, client)
                reply = await self._call(effect, client, probe.request, sending, space, {}, added)
        except http_client.FAULTS as error:
            lost(self._name, error, sending)
            return None
        if reply.result is None or mcp_results.is_error(reply.result):
            log.warning("effect %s: the look-up's answer is an error", effect.id)
            return None
        found = mcp_results.document(reply.result)
        return await probed(effect, probe, found and found.start(self._max_answer_bytes))

    async def tools(self, caller: str, user: str | None = None) -> list[Members]:
        """All that the server lists."""
        async with (
            self.reaching(self.tool.terms[None].timeout_seconds),
            self.transport.own_session(caller, user, None) as client,
        ):
            return await self.listed(client)

    async def listed(self, client: McpClient, passed: Headers = ()) -> list[Members]:
        """As `tools`, in this client's session. Raises `http_client.FAULTS`."""
        found: list[Members] = []
        cursor = None
        for _ in range(_MAX_PAGES):
            params = _fitted(jsonrpc.raws({"cursor": cursor} if cursor else {}), client, {})
            request = jsonrpc.request(transport.new_id(), "tools/list", params)
            reply = await self.transport.ask(request, client, SendState(), passed)
            result = reply.result
            if (page := jsonrpc.member(result, "tools", list[Members])) is None:
                raise await self._wrong_url(reply) or BadResponse(
                    f"it answered {reply.status} to tools/list, with no list"
                )
            found += page
            if not (cursor := jsonrpc.member(result, "nextCursor", str)):
                break
        return found

    async def _wrong_url(self, reply: ServerReply, deadline: float = inf) -> BadResponse | None:
        if self._connections is None:
            return None
        return await wrong_url.cause(reply, self._connections, deadline)

    async def _mirrored(self, request: Request, client: McpClient) -> Headers:
        """The arguments that a stateless server wants repeated as Mcp-Param-* headers."""
        if not (self.tool.url and mcp.is_stateless(client.session.version)):
            return ()
        from mcp.shared import inbound  # which takes long to import

        for each in await self.listed(client, request.headers):
            schema = jsonrpc.member(each, "inputSchema", dict[str, Any])
            is_called = jsonrpc.member(each, "name", str) == mcp.name_of(request)
            if is_called and not inbound.find_invalid_x_mcp_header(schema):
                names = inbound.x_mcp_header_map(schema)
                mirrored = inbound.mcp_param_headers(names, json.loads(request.body))
                return tuple((name.lower(), value) for name, value in mirrored.items())
        return ()

    async def _call(
        self,
        effect: Effect,
        waiting: McpClient | None,
        request: Request,
        sending: SendState,
        space: Space,
        meta: dict[str, str],
        added: Headers = (),
    ) -> ServerReply:
        envelope = Envelope.of(request)
        version = envelope.version if envelope else None
        own_session = self.transport.own_session(effect.principal, effect.user_name, version)
        async with nullcontext(waiting) if waiting else own_session as client:
            params = (envelope or Envelope(mcp.CALL, "", {})).params_of(request)
            message = jsonrpc.request(transport.new_id(), mcp.CALL, _fitted(params, client, meta))
            passed = (*_passed(request.headers), *added)
            return await self.transport.ask(message, replace(client, space=space), sending, passed)


def _fitted(params: Members, client: McpClient, meta: dict[str, str]) -> Members:
    given = jsonrpc.inner(params, "_meta") | jsonrpc.raws(meta)
    if mcp.is_stateless(client.session.version):
        required = {mcp.VERSION_META: client.session.version, mcp.CAPABILITIES_META: {}}
        given = jsonrpc.raws(required) | given
    return params | {"_meta": jsonrpc.raw(given)}


def _passed(stored: Headers) -> Headers:
    own = (mcp.ENVELOPE_HEADER, tickets.TICKET_HEADER)
    return tuple(pair for pair in stored if pair[0] not in own)
