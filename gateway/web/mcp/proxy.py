"""Where each MCP message goes: through the engine, straight to the server, or nowhere."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from msgspec.structs import replace
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from gateway.authority.access import ANYONE
from gateway.engine.capacity import Slot, aside
from gateway.engine.carriers.mcp import McpCarrier
from gateway.model import jsonrpc, mcp
from gateway.model.call import Identity
from gateway.model.jsonrpc import Malformed, Members, Message
from gateway.model.mcp import McpClient, McpSession
from gateway.model.messages import Answer, Headers, header
from gateway.model.problems import Code, Problem, shown
from gateway.model.request.content import text_bytes
from gateway.replica.replica import Replica
from gateway.telemetry import Served, metrics
from gateway.web import asgi, problems, slow_readers
from gateway.web.caller_token import CallerToken
from gateway.web.mcp import inbound
from gateway.web.mcp.outbound import McpClientInfo
from gateway.web.mcp.response import McpResponse
from gateway.web.mcp.sign_in import SignIn

PREFIX = b"/mcp/"

# Clients ask for these as they connect, and some give up at an error.
_LISTS = {
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}
_OFFERS = ("elicitation", "sampling")
_NOT_ALLOWED = Answer(405, (("allow", "POST"),), b"")
# What a page may read of an answer, besides what browsers always show it.
_EXPOSED = (
    *("mcp-session-id", "www-authenticate", "retry-after", "idempotent-replayed"),
    *("effect-id", "effect-state", "effect-problem", "effect-redacted"),
)
_DRAIN_POLL_SECONDS = 0.5
_COPIES = 3  # of a request: as it came, as it is stored, and as it is sent


class McpProxy:
    def __init__(self, replica: Replica) -> None:
        self._replica, self.sign_in = replica, SignIn(replica.config)
        self._origins = {name: e.tool.allowed_origins for name, e in replica.mcp.carriers.items()}
        # For requests whose origin has been found among those of their tool.
        self._for_browsers = CORSMiddleware(
            self._serve,
            allow_origin_regex=".*",
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=["*"],
            expose_headers=_EXPOSED,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origins = asgi.values(scope, b"origin")
        is_allowed = origins and origins[0] in self._origins.get(_name(scope), ())
        await (self._for_browsers if is_allowed else self._serve)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        replica, response, client_info = (
            self._replica,
            McpResponse(scope, receive, send),
            McpClientInfo(),
        )
        name, exchange, token = _name(scope), None, CallerToken(scope)
        try:
            inbound.check_origin(scope, self._origins.get(name, ()))
            audience = self.sign_in.audience(scope)
            identity = await replica.authenticator.authenticate(token.text, audience)
            token.check_head()
            if name not in replica.mcp.carriers:
                await replica.access.require(identity, ANYONE)
                replica.access.check_tool(name)
                raise Problem(Code.NOT_FOUND, f"{name} is no MCP server. It is at /tools/{name}.")
            with replica.capacity.slot(name, identity.caller, identity.credential_id) as slot:
                exchange = _Exchange(
                    replica, scope, identity, name, token, slot, response, client_info
                )
                response.enter(slot, replica.config.limits)
                answer = await exchange.answer(receive)
                slot.release_parsed()
                await response.finish(answer)
        except slow_readers.TooSlow:
            pass
        except Exception as error:
            problem = problems.from_error(error)
            if exchange is None or not exchange.counted:
                with Served(name, *_trace_headers(scope), verb="refuse") as served:
                    served.answered(problem.code)
            await response.finish(self.sign_in.challenging(scope, client_info.refused(problem)))


class _Exchange:
    """One HTTP request."""

    counted = False

    def __init__(
        self,
        replica: Replica,
        scope: Scope,
        identity: Identity,
        tool: str,
        token: CallerToken,
        slot: Slot,
        response: McpResponse,
        client_info: McpClientInfo,
    ) -> None:
        self._replica, self._calls, self._scope = replica, replica.mcp, scope
        self._identity, self._tool, self._slot, self._token = identity, tool, slot, token
        self._response, self._client_info = response, client_info
        self._carrier: McpCarrier = replica.mcp.carriers[tool]
        self._seconds = self._carrier.tool.terms[None].timeout_seconds
        self._passed: Headers = inbound.passed_headers(scope, self._carrier.tool)

    async def answer(self, receive: Receive) -> Answer:
        method = self._scope["method"]
        message = await self._read(receive) if method == "POST" else None
        client = await self._client(message)
        self._slot.arrive()
        # A tool that is still running here may be waiting for a response.
        if self._replica.draining and not (message and message.is_response):
            raise Problem(
                Code.UNAVAILABLE, "This gateway is shutting down. Retry with the same key."
            )
        if message is not None and message.is_request:
            return await self._request(message, client)
        await self._check_credential()
        if message is not None:
            return await self._pass_on(message, client)
        if not asgi.values(self._scope, b"mcp-session-id") or method not in ("GET", "DELETE"):
            return _NOT_ALLOWED
        if method == "DELETE":
            return _bare(await self._calls.sessions.end(self._carrier, self._tool, client))
        return await self._stream(self._listen(client), self._recheck_credential)

    async def _read(self, receive: Receive) -> Message:
        limits = self._replica.config.limits
        body = await asgi.read_body(
            self._scope,
            receive,
            limits.max_body_bytes,
            limits.request_seconds,
            lambda size: self._slot.hold_body(_COPIES * size),
            partial(self._replica.revoked_tokens.require, self._identity, self._tool),
        )
        size = text_bytes(body)
        await self._slot.reserve_parsed(size)
        message = await aside(
            size, lambda: jsonrpc.from_client(body, limits.max_body_bytes, limits.max_nesting)
        )
        self._client_info.id, self._client_info.method = message.id, message.method
        self._token.check_body(body)
        if message.method not in (mcp.CALL, *inbound.READING):
            self._slot.release_parsed()
        return message

    async def _client(self, message: Message | None) -> McpClient:
        caller, session = self._identity.principal, None
        initializes = message is not None and message.method == "initialize"
        if (tokens := asgi.values(self._scope, b"mcp-session-id")) and not initializes:
            session = await self._calls.sessions.read(caller, self._tool, ",".join(tokens))
        version = self._client_info.version = inbound.version(
            self._scope, message, session.version if session else None
        )
        if initializes:
            self._client_info.version = mcp.UNNAMED_VERSION
            offered = jsonrpc.inner(message.params if message else None, "capabilities")
            session = McpSession("", None, tuple(name for name in _OFFERS if name in offered))
        elif session is None or mcp.is_stateless(version):
            session = McpSession(version)
        asked = message.id if message and isinstance(message.id, jsonrpc.Id) else None
        forward, space = await self._forwarder(message), self._slot.answer
        return McpClient(caller, session, asked, forward, space, self._identity.user_name)

    async def _forwarder(self, message: Message | None) -> Callable[[Message], bool]:
        """What passes the server's requests and notifications on to this client."""
        seal = await self._calls.sessions.sealer(self._identity.principal, self._tool)
        terms, began = self._carrier.tool.terms, time.time()
        name = jsonrpc.member(message.params, "name", str) if message else None
        seconds = (terms.get(name) or terms[None]).timeout_seconds

        def forward(from_server: Message) -> bool:
            if from_server.is_request:
                # No later than the attempt's deadline. On a session's own stream there is none.
                from_server = seal(from_server, (began if message else time.time()) + seconds)
            if message is None and from_server.method == inbound.UPDATED:
                uri = jsonrpc.member(from_server.params, "uri", str)
                return self._response.forward(
                    from_server.encode(), partial(self._may_subscribe, uri)
                )
            return self._response.forward(from_server.encode())

        return forward

    async def _may_subscribe(self, uri: str | None) -> bool:
        """A session's own stream needs no grant, and a subscription may have outlasted its own."""
        asked = jsonrpc.request(0, "resources/subscribe", {"uri": jsonrpc.raw(uri)})
        try:
            await self._authorize(asked)
        except Problem as problem:
            if problem.code is not Code.DENIED:
                raise
            return False
        return True

    async def _authorize(self, read: Message) -> None:
        request = inbound.request(read, self._carrier.tool, self._client_info.version, self._passed)
        await self._calls.authorize_read(self._identity, self._tool, request, self._slot)

    async def _request(self, message: Message, client: McpClient) -> Answer:
        method = message.method
        if method == inbound.LISTEN:
            watched = jsonrpc.inner(message.params, "notifications").get("resourceSubscriptions")
            reads = watched is not None and bytes(watched) not in (b"null", b"[]")
            if not reads:
                return await self._stream(self._relay(message, client), self._recheck_credential)
            recheck = partial(self._authorize, message)
            return await self._stream(self._perform(message, client), recheck)
        if method == mcp.CALL or method in inbound.READING:
            return await self._response.carry(self._observed(message, client))
        if method not in inbound.CONNECTING:
            detail = f"The gateway does not pass on the method {shown(str(method))}."
            raise Malformed(jsonrpc.METHOD_NOT_FOUND, detail)
        if method == "initialize":
            self._response.may_stream = False  # the session's id goes in the answer's head
        return await self._response.carry(self._relay(message, client))

    async def _observed(self, message: Message, client: McpClient) -> Answer:
        given = jsonrpc.inner(message.params, "_meta")
        parent, state = (jsonrpc.member(given, name, str) for name in ("traceparent", "tracestate"))
        if parent is None:
            parent, state = _trace_headers(self._scope)
        verb = mcp.CALL if message.method == mcp.CALL else "read"
        self.counted = True
        with Served(self._tool, parent, state, verb) as served:
            try:
                answer = await self._perform(message, client)
            except Problem as problem:
                served.answered(problem.code)
                raise
            except asyncio.CancelledError:
                served.answered(metrics.ABANDONED)
                raise
            names_given = dict(answer.headers)
            result = metrics.ANSWERED if "effect-id" in names_given else metrics.READ
            served.answered(metrics.REPLAYED if "idempotent-replayed" in names_given else result)
            return answer

    async def _perform(self, message: Message, client: McpClient) -> Answer:
        settings = self._carrier.tool
        request = inbound.request(message, settings, self._client_info.version, self._passed)
        operations = settings.operations_of(mcp.name_of(request))
        self._client_info.keyed_by_arguments = any(each.key for each in operations.values())
        step_ref = inbound.step_ref(self._scope, message) if message.method == mcp.CALL else None
        self._client_info.is_step = step_ref is not None
        try:
            reply = await self._calls.perform(
                self._identity,
                self._tool,
                request,
                inbound.keys(self._scope, message),
                client,
                asgi.trace_id(self._scope),
                step_ref,
                self._slot,
            )
        except Problem as problem:
            if problem.code is Code.DENIED and message.method in _LISTS:
                return self._client_info.empty_list(_LISTS[message.method])
            raise
        answer = reply.answer
        if reply.rest is not None:
            rest = [chunk async for chunk in reply.rest.chunks]
            answer = replace(answer, body=b"".join([answer.body, *rest]))
        return self._client_info.passed_on(answer, reply.effect, reply.replayed)

    async def _relay(self, message: Message, client: McpClient) -> Answer:
        await self._check_credential()
        message = replace(message, params=inbound.cleaned(message.params))
        answer = await self._carrier.relay(message, client, self._passed, self._seconds)
        response = mcp.response_in(answer.body)
        if response is None or response.result is None:
            return self._client_info.passed_on(answer)
        result, added = response.result, Headers()
        if message.method == "tools/list":
            listed = jsonrpc.member(result, "tools", list[Members]) or []
            allowed = await self._calls.callable(self._identity, self._tool, listed)
            kept = mcp.stored(jsonrpc.result(None, result | {"tools": jsonrpc.raw(allowed)}))
            answer = replace(answer, body=kept.body)
        elif message.method == "initialize":
            upstream = header(answer.headers, "mcp-session-id") or None
            agreed = jsonrpc.member(result, "protocolVersion", str)
            if agreed not in mcp.SESSION_VERSIONS:
                detail = "The server chose a revision that the gateway does not know."
                raise Problem(Code.TOOL_UNREACHABLE, detail)
            session = McpSession(str(agreed), upstream, client.session.offers)
            session_id = await self._calls.sessions.issue(client.caller, self._tool, session)
            added = (("mcp-session-id", session_id),)
        passed = self._client_info.passed_on(answer)
        return replace(passed, headers=(*passed.headers, *added))

    async def _pass_on(self, message: Message, client: McpClient) -> Answer:
        if message.method is not None and not message.method.startswith("notifications/"):
            detail = f"{shown(message.method)} is no notification. A request needs an id."
            raise Malformed(jsonrpc.INVALID_REQUEST, detail)
        passed = message if message.method in inbound.NOTIFYING else None
        if message.is_response:
            passed = await self._calls.sessions.unseal(client.caller, self._tool, message)
        if passed is not None:
            async with self._carrier.reaching(self._seconds):
                reply = await self._carrier.transport.tell(passed, client, self._passed)
            if reply.status >= 300:
                return _bare(reply.status)
        return _bare(202)

    async def _listen(self, client: McpClient) -> Answer:
        async with self._carrier.reaching(None):
            return _bare((await self._carrier.transport.listen(client, self._response.open)).status)

    async def _stream(
        self, work: Coroutine[Any, Any, Answer], recheck: Callable[[], Awaitable[None]]
    ) -> Answer:
        """One that has no end of its own. Its client opens another."""

        async def cut_when_over() -> None:
            while not (self._replica.draining or self._tool in self._replica.outdated):
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            self._response.cut()

        cutter = asyncio.create_task(cut_when_over())
        try:
            return await self._response.carry(work, recheck)
        finally:
            cutter.cancel()

    async def _recheck_credential(self) -> None:
        self._identity.check_expiry()
        await self._check_credential()

    async def _check_credential(self) -> None:
        await self._replica.access.require(self._identity, ANYONE)


def _name(scope: Scope) -> str:
    path: bytes = scope["raw_path"]
    return path[len(PREFIX) :].decode().removesuffix("/")


def _trace_headers(scope: Scope) -> tuple[str, str]:
    return ",".join(asgi.values(scope, b"traceparent")), ",".join(asgi.values(scope, b"tracestate"))


def _bare(status: int) -> Answer:
    """The server's status. Its 401 or its redirect would be taken for the gateway's."""
    return Answer(status if status < 300 or status in (400, 404, 405, 409) else 502, (), b"")
