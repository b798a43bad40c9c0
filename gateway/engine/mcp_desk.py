"""An MCP client's requests, turned into the calls that the engine admits."""

import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from effect_client import meta
from gateway.authority.judge import Judge, PolicyChanged
from gateway.config.settings import Config
from gateway.engine import calls, windows
from gateway.engine.capacity import Room
from gateway.engine.mcp_sessions import Sessions
from gateway.engine.perform import Performer, Reply
from gateway.model import content, decisions, jsonrpc, mcp
from gateway.model.call import Call, Identity
from gateway.model.decisions import Decision, Phase, Question
from gateway.model.jsonrpc import Members
from gateway.model.mcp import Envelope, Peer
from gateway.model.messages import Request
from gateway.model.problems import Code, Problem
from gateway.model.states import State
from gateway.model.steps import Marks
from gateway.store import standing
from gateway.store.database import Database, Lock
from gateway.tools.mcp.carrier import McpCarrier

# For this long a trusted server's word on what only reads is taken without asking again.
_HINT_SECONDS = 30


class McpDesk:
    def __init__(
        self,
        config: Config,
        carriers: Mapping[str, McpCarrier],
        database: Database,
        judge: Judge,
        performer: Performer,
        sessions: Sessions,
    ) -> None:
        self.carriers, self.sessions = carriers, sessions
        self._config, self._database = config, database
        self._judge, self._performer = judge, performer
        self._hints: dict[str, tuple[float, set[str | None]]] = {}

    async def perform(
        self,
        identity: Identity,
        tool: str,
        request: Request,
        keys: Sequence[str],
        peer: Peer,
        trace_id: str | None,
        marks: Marks | None,
        room: Room,
    ) -> Reply:
        name = mcp.name_of(request)
        operation = self.carriers[tool].tool.operations.get(name)
        is_read = await self._is_read(tool, name, identity.caller)
        if not (is_read or keys or marks or (operation and operation.has_key)):
            raise Problem(
                Code.KEY_MISSING,
                f"The tool {name} may have side effects, so a call needs a key that stays the same "
                f'when it is retried. The client gives one in _meta["{meta.KEY}"] or the header '
                f"Idempotency-Key; or an operator sets `key` in [tools.{tool}.operations.{name}].",
            )
        window_seconds = operation.window_seconds if operation else None
        if window_seconds is not None:
            keys = ["to be replaced"]
        call = await calls.understand(
            self._config, identity, tool, request, keys, trace_id, marks, is_read=is_read
        )
        if window_seconds is not None:
            call = await windows.keyed(self._database, call, window_seconds)
        call = calls.shed(replace(call, peer=peer))
        reply = await self._performer.perform(call, room)
        # The question is read outside any admission, so a continuation is admitted twice.
        if reply.replayed and reply.effect and reply.effect.state is State.SUSPENDED:
            question, envelope = mcp.response_in(reply.answer.body), Envelope.of(request)
            if question and question.result and envelope and envelope.answers(question.result):
                call = replace(call, resumes=reply.effect.attempt)
                return await self._performer.perform(call, room)
        return reply

    async def callable(self, identity: Identity, tool: str, listed: list[Members]) -> list[Members]:
        """Of the server's tools, those that policy shows to this caller."""
        settings = self.carriers[tool].tool
        offered, questions = [], []
        for each in listed:
            name = jsonrpc.member(each, "name", str) or ""
            tasks = jsonrpc.member(jsonrpc.inner(each, "execution"), "taskSupport", str)
            if (
                mcp.TOOL_NAME.fullmatch(name)
                and not settings.resembled(name)
                and tasks != "required"
            ):
                request = Request("POST", f"/{name}", "", (), b"")
                terms = settings.terms.get(name) or settings.terms[None]
                empty = content.parse(request, {}, 0, 0)
                call = Call(identity, tool, name, request, empty, terms, None, None)
                offered.append({part: each[part] for part in each if part != "execution"})
                questions.append(Question(Phase.LIST, call))
        decided = await self._decide(identity, questions)
        for decision in decided:
            if decisions.code(decision) is not Code.DENIED:
                raise decisions.problem(decision, None)
        return [each for each, decision in zip(offered, decided, strict=True) if decision.allow]

    async def _decide(self, identity: Identity, questions: list[Question]) -> list[Decision]:
        while True:
            try:
                async with self._database.transaction(Lock.SHARED) as tx:
                    found = await standing.read(tx, None, [identity.credential_id])
                    hearing = self._judge.hear(found, tx.now)
                    return [
                        each
                        if isinstance(each, Decision)
                        else await hearing.decide_patiently(asked)
                        for asked, each in zip(
                            questions, await hearing.decide(questions), strict=True
                        )
                    ]
            except PolicyChanged:
                await self._judge.refresh()

    async def _is_read(self, tool: str, name: str, caller: str) -> bool:
        settings = self.carriers[tool].tool
        operation = settings.operations.get(name)
        if not mcp.TOOL_NAME.fullmatch(name):
            return True  # a method, such as resources/read
        if operation and (operation.effect is not None or operation.has_key):
            return not operation.is_effect
        if not settings.trust_read_only_hint:
            return False
        until, read_only = self._hints.get(tool, (0.0, set()))
        if time.monotonic() >= until:
            read_only = {
                jsonrpc.member(each, "name", str)
                for each in await self.carriers[tool].tools(caller)
                if jsonrpc.member(jsonrpc.inner(each, "annotations"), "readOnlyHint", bool)
            }
            self._hints[tool] = time.monotonic() + _HINT_SECONDS, read_only
        return name in read_only
