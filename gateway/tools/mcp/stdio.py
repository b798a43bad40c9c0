"""A server on stdio: which process serves whom, and when one is replaced.

A process never serves two callers, since its state and its questions cannot be told apart by
request. One that may put questions to its client serves a single session.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from msgspec.structs import replace

from gateway.config.mcp import McpTool
from gateway.model import jsonrpc, mcp
from gateway.model.jsonrpc import Message
from gateway.model.mcp import McpClient, McpSession
from gateway.model.memory import Space
from gateway.model.messages import Headers
from gateway.store.mcp_mailbox import Mailbox
from gateway.store.postgres.errors import StoreError
from gateway.tools.http_client import BadResponse, SendState, until
from gateway.tools.mcp import transport
from gateway.tools.mcp.process import Process
from gateway.tools.mcp.transport import ServerReply
from gateway.tools.redaction import Redactors

log = logging.getLogger(__name__)

# A command that fails at once is not started again for each call.
_RESTART_SECONDS = 1
_PING_SECONDS = 10
_SHARE = 3  # a caller may keep this many processes busy for each that it leaves to others

_ProcessKey = tuple[str, bool, str | None]  # the caller, whether stateless, and a session


class StdioTransport:
    def __init__(
        self,
        name: str,
        tool: McpTool,
        max_message_bytes: int,
        redactors: Redactors,
        mailbox: Mailbox | None,
    ) -> None:
        self._max_bytes, self._redactors = max_message_bytes, redactors
        self._name, self._tool, self._mailbox = name, tool, mailbox
        self._longest_seconds = max(terms.timeout_seconds for terms in tool.terms.values())
        self._processes: dict[_ProcessKey, Process] = {}
        self._listeners: dict[_ProcessKey, list[McpClient]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._being_checked: set[Process] = set()
        self._fault, self._failed_at = "", float("-inf")

    async def close(self) -> None:
        for process in self._processes.values():
            process.stop()
        await asyncio.gather(*self._tasks)

    async def ask(
        self, request: Message, client: McpClient, sending: SendState, headers: Headers = ()
    ) -> ServerReply:
        if request.method == "initialize":
            return await self._initialize(request, client)
        async with self._using(client) as process:
            try:
                reply = await process.ask(request, client, sending)
            except asyncio.CancelledError:
                self._check_alive(process, client.space)
                raise
        if request.method == "server/discover" and reply.result is None and not process.users:
            process.stop()  # its client will now ask for a session
        return reply

    async def tell(self, message: Message, client: McpClient, headers: Headers = ()) -> ServerReply:
        # The gateway has initialized the process itself, and cancels what its clients abandon.
        if message.is_response and self._mailbox is not None:
            await self._mailbox.answer(self._address(client, message.id), message.encode())
        return ServerReply(202)

    async def listen(self, client: McpClient, opened: Callable[[], None]) -> ServerReply:
        """It starts no process, and outlasts any: only its client or the gateway ends it."""
        key = _process_key(client)
        self._listeners.setdefault(key, []).append(client)
        try:
            opened()
            return await asyncio.Future[ServerReply]()
        finally:
            self._listeners[key].remove(client)
            if not self._listeners[key]:
                del self._listeners[key]

    async def end(self, client: McpClient) -> ServerReply:
        process = self._processes.get(_process_key(client))
        if process is not None and client.session.upstream and not process.users:
            process.stop()
        return ServerReply(405)  # a session is only a token, which goes on working

    @asynccontextmanager
    async def own_session(
        self, caller: str, user: str | None, version: str | None
    ) -> AsyncIterator[McpClient]:
        yield McpClient(caller, McpSession(version or mcp.SESSION_VERSIONS[-1]))

    async def _initialize(self, request: Message, client: McpClient) -> ServerReply:
        own = secrets.token_hex(12) if client.session.offers else None
        session = McpSession(mcp.SESSION_VERSIONS[-1], own, client.session.offers)
        async with self._using(replace(client, session=session)) as process:
            result = process.initialize_result
        spoken = (jsonrpc.member(each, "protocolVersion", str) for each in (request.params, result))
        agreed = min(filter(mcp.SESSION_VERSIONS.__contains__, map(str, spoken)), default="")
        result = result | jsonrpc.raws({"protocolVersion": agreed} if agreed else {})
        return ServerReply(200, jsonrpc.result(request.id, result), session=own)

    @asynccontextmanager
    async def _using(self, client: McpClient) -> AsyncIterator[Process]:
        process = self._processes.get(_process_key(client))
        if process is None or process.ended:
            process = self._start(client)
        process.users += 1
        try:
            try:
                await process.until_ready()
            except BadResponse as error:
                self._fault, self._failed_at = str(error), time.monotonic()
                raise
            yield process
        finally:
            process.users -= 1
            process.used_at = time.monotonic()

    def _start(self, client: McpClient) -> Process:
        if time.monotonic() - self._failed_at < _RESTART_SECONDS:
            raise BadResponse(self._fault)
        self._processes = {at: each for at, each in self._processes.items() if not each.ended}
        limit = self._tool.max_processes
        busy = [at[0] for at, each in self._processes.items() if each.users]
        own, left = busy.count(client.caller), limit - len(busy) - 1
        if left < 0:
            raise BadResponse(f"all {limit} of its processes are busy")
        if own and own + 1 > _SHARE * left:
            raise BadResponse("this caller keeps its whole share of the processes busy")
        if len(self._processes) >= limit:
            idle = {at: each for at, each in self._processes.items() if not each.users}
            # A caller that opens many sessions displaces its own first.
            idle[min(idle, key=lambda at: (at[0] != client.caller, idle[at].used_at))].stop()
        handshake = transport.discovery()
        if not mcp.is_stateless(client.session.version):
            handshake = transport.initialize(mcp.SESSION_VERSIONS[-1], client.session.offers)
        key = _process_key(client)
        process = self._processes[key] = Process(
            self._name,
            self._tool,
            self._max_bytes,
            self._redactors,
            handshake,
            self._ask_client,
            lambda: self._listeners.get(key, []),
        )
        self._keep(process.task)
        return process

    async def _ask_client(self, request: Message, clients: list[McpClient]) -> Message | None:
        """The client's response may reach any replica, so it comes back through the database."""
        wanted = str(request.method).partition("/")[0]
        able = [client for client in clients if wanted in client.session.offers]
        if not able or self._mailbox is None:
            return transport.answer_without_client(request)
        relayed = replace(request, id=transport.new_id())
        try:
            async with self._mailbox.expecting(self._address(able[0], relayed.id)) as wait:
                if not any(client.forward(relayed) for client in able):
                    return transport.answer_without_client(request)
                answer = await wait(self._longest_seconds)
        except StoreError as error:
            log.warning("a request of tool %s could not be passed on: %s", self._name, error)
            return transport.answer_without_client(request)
        # Even an error would now wake a tool whose attempt is over.
        response = jsonrpc.from_server(answer) if answer else None
        return replace(response, id=request.id) if response else None

    def _check_alive(self, process: Process, space: Space) -> None:
        """After a request that got no response: a process that answers nothing is replaced."""

        async def check() -> None:
            ping = jsonrpc.request(0, "ping")
            # A server with one thread says nothing while its tool runs.
            try:
                async with until(time.monotonic() + self._longest_seconds + _PING_SECONDS, space):
                    await process.ask(ping, McpClient("", McpSession("")), SendState())
            except TimeoutError:
                log.warning("the process of tool %s answers nothing, and is ended", self._name)
                process.stop()
            except ConnectionError:
                pass
            finally:
                self._being_checked.discard(process)

        if process not in self._being_checked:
            self._being_checked.add(process)
            self._keep(asyncio.create_task(check()))

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _address(self, client: McpClient, request_id: object) -> str:
        return f"{self._name} {client.caller} {request_id!r}"


def _process_key(client: McpClient) -> _ProcessKey:
    return client.caller, mcp.is_stateless(client.session.version), client.session.upstream
