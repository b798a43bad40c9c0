"""An MCP client's requests, turned into the calls that the engine admits."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from effect_client.protocol import mcp_meta
from gateway.authority import access
from gateway.authority.policy.evaluator import PolicyEvaluator
from gateway.config.operations import Operation
from gateway.config.settings import Config
from gateway.engine import understand
from gateway.engine.capacity import Slot, aside
from gateway.engine.carriers.mcp import McpCarrier
from gateway.engine.mcp.listings import Listings
from gateway.engine.mcp.sessions import Sessions
from gateway.engine.payloads import Payloads
from gateway.engine.perform import Performer, Reply
from gateway.model import decisions, jsonrpc, mcp
from gateway.model.call import Call, Identity
from gateway.model.decisions import Decision, Phase, Question
from gateway.model.jsonrpc import Members
from gateway.model.mcp import Envelope, McpClient
from gateway.model.mcp_schemas import ToolSchemas
from gateway.model.messages import RECORD, Headers, Request
from gateway.model.problems import Code, Problem
from gateway.model.request import content
from gateway.model.request.keys import from_header
from gateway.model.states import State
from gateway.model.steps import StepRef
from gateway.store.postgres.database import Database

# For this long a trusted server's word on what only reads is taken without asking again.
_HINT_SECONDS = 30


class McpCalls:
    def __init__(
        self,
        config: Config,
        carriers: Mapping[str, McpCarrier],
        database: Database,
        evaluator: PolicyEvaluator,
        performer: Performer,
        payloads: Payloads,
        sessions: Sessions,
    ) -> None:
        self.carriers, self.sessions = carriers, sessions
        self._config, self._database = config, database
        self._evaluator, self._performer, self._payloads = evaluator, performer, payloads
        self._listings = Listings(carriers)
        self._hints: dict[str, tuple[float, set[str | None]]] = {}

    async def perform(
        self,
        identity: Identity,
        tool: str,
        request: Request,
        keys: Sequence[str],
        client: McpClient,
        trace_id: str | None,
        step_ref: StepRef | None,
        slot: Slot,
    ) -> Reply:
        name = mcp.name_of(request)
        matched = await understand.match(self._config, tool, request, slot)
        operation = matched.operation
        has_key = bool(keys or step_ref or (operation and operation.key))
        is_read = await self._is_read(identity, tool, request, operation, has_key)
        settings = self.carriers[tool].tool
        is_observed = settings.terms_for(matched.name if operation else None, None).observed
        if not (is_read or has_key or is_observed):
            await self._check_credential(identity)
            raise Problem(
                Code.KEY_MISSING,
                f"The tool {name} may have side effects, so a call needs a key that stays the same "
                f'when it is retried. The client gives one in _meta["{mcp_meta.KEY}"] or the '
                "header Idempotency-Key; or an operator sets `key` in "
                f"[tools.{tool}.operations.{matched.name}].",
            )
        schemas = None
        if operation is not None and operation.is_keyed_by_arguments:
            schemas = await self._listings.recent(tool, name, client, _passed(request))
        call = await understand.understand(
            *(self._config, identity, tool, request, keys, slot, trace_id, step_ref),
            matched=matched,
            is_read=is_read,
            simplify=(schemas or ToolSchemas({})).without_defaults,
        )
        call = replace(call, client=client)
        if is_observed and call.own_key is None:
            call = replace(call, own_key=_own_key(keys))
        if not (call.is_read or call.objection):
            call = replace(call, objection=await self._objection(call, client))
        reply = await self._performer.perform(call, slot)
        # The question is read outside any admission, so a continuation is admitted twice.
        if reply.replayed and (resuming := await self._resuming(call, reply, slot)):
            return await self._performer.perform(resuming, slot)
        return await self._as_result(call, client, reply)

    async def authorize_read(
        self, identity: Identity, tool: str, request: Request, slot: Slot
    ) -> None:
        """Raises the problem where this read would now be refused. Nothing is sent."""
        call = await understand.understand(
            self._config, identity, tool, request, (), slot, is_read=True
        )
        await self._performer.authorize_read(call, slot)

    async def _objection(self, call: Call, client: McpClient) -> tuple[Code, str] | None:
        """A server's own refusal of bad arguments would look like any other error: doubt."""
        name, faults = mcp.name_of(call.request), list[str]()
        # What was remembered may be out of date, so only a current schema refuses.
        for listed in (self._listings.recent, self._listings.current):
            schemas = await listed(call.tool, name, client, _passed(call.request))
            faults = await aside(call.size, partial(_faults, schemas, call.request.body))
            if not faults:
                return None
        return Code.REQUEST_INVALID, (
            f"The arguments do not fit the inputSchema of {name}, so nothing was sent. "
            f"Correct them and call it again. {'; '.join(faults)}."
        )

    async def _as_result(self, call: Call, client: McpClient, reply: Reply) -> Reply:
        """The record that a look-up or an operator found, as the tool would have returned it."""
        if RECORD not in reply.answer.headers:
            return reply
        name = mcp.name_of(call.request)
        schemas = await self._listings.recent(call.tool, name, client, _passed(call.request))
        if (result := (schemas or ToolSchemas({})).result_for(reply.answer.body)) is None:
            return reply
        return replace(reply, answer=mcp.stored(jsonrpc.result(None, result)))

    async def _resuming(self, call: Call, replay: Reply, slot: Slot) -> Call | None:
        """The next round, if the call answers the question that it has just been replayed."""
        effect, envelope = replay.effect, Envelope.of(call.request)
        if effect is None or envelope is None or effect.state is not State.SUSPENDED:
            return None
        question = mcp.response_in(replay.answer.body)
        if not (question and envelope.answers(mcp.as_asked(question.result or {}, effect))):
            return None
        stored = await self._payloads.request(effect, slot)
        if stored is None:
            return None
        # With the first round's arguments: those were approved, ignored fields and all.
        request = replace(call.request, body=stored.body)
        first = await understand.from_stored(effect, request, slot)
        return replace(call, request=request, parsed=first.parsed, resumes=effect.attempt)

    async def callable(self, identity: Identity, tool: str, listed: list[Members]) -> list[Members]:
        """Of the server's tools, those that policy shows to this caller."""
        settings = self.carriers[tool].tool
        asked: list[tuple[int, Question]] = []
        for at, each in enumerate(listed):
            name = jsonrpc.member(each, "name", str) or ""
            tasks = jsonrpc.member(jsonrpc.inner(each, "execution"), "taskSupport", str)
            if not mcp.is_usable(name) or settings.resembled(name) or tasks == "required":
                continue
            request, operations = (
                Request("POST", f"/{mcp.spelled(name)}", "", (), b""),
                settings.operations_of(name),
            )
            always = any(one.when is None for one in operations.values())
            for operation in {*operations} | (set() if always else {mcp.spelled(name)}):
                empty, terms = content.LazyContent(request, {}), settings.terms_for(operation, None)
                call = Call(identity, tool, operation, request, empty, terms, None, None)
                asked.append((at, Question(Phase.LIST, call)))
        decided = await self._decide(identity, [question for _, question in asked])
        for decision in decided:
            if decisions.code(decision) is not Code.DENIED:
                raise decisions.problem(decision, None)
        shown = {at for (at, _), decision in zip(asked, decided, strict=True) if decision.allow}
        return [
            {part: listed[at][part] for part in listed[at] if part != "execution"}
            for at in sorted(shown)
        ]

    async def _decide(self, identity: Identity, questions: list[Question]) -> list[Decision]:
        async def decide() -> list[Decision]:
            async with self._database.transaction(lazy=True) as tx:
                evaluation = await self._evaluator.lock_and_read(tx, [identity], ())
                decided = await evaluation.decide_all(questions)
            return [
                Decision(True) if evaluation.may_observe(question.call, decision) else decision
                for question, decision in zip(questions, decided, strict=True)
            ]

        return await self._evaluator.retry_on_new_policy(decide)

    async def _is_read(
        self,
        identity: Identity,
        tool: str,
        request: Request,
        operation: Operation | None,
        has_key: bool,
    ) -> bool:
        settings = self.carriers[tool].tool
        if not mcp.TOOL_NAME.fullmatch(request.path[1:]):
            return True  # a method, such as resources/read
        if operation and (operation.effect is not None or operation.key):
            return not operation.is_effect
        if not settings.trust_read_only_hint:
            return False
        until, read_only = self._hints.get(tool, (0.0, set()))
        if time.monotonic() >= until:
            await self._check_credential(identity)
            try:
                listed = await self.carriers[tool].tools(identity.principal, identity.user_name)
            except Problem:
                if has_key:
                    return False  # only its key's record can say that nothing happened
                raise
            read_only = {
                jsonrpc.member(each, "name", str)
                for each in listed
                if jsonrpc.member(jsonrpc.inner(each, "annotations"), "readOnlyHint", bool)
            }
            self._hints[tool] = time.monotonic() + _HINT_SECONDS, read_only
        return mcp.name_of(request) in read_only

    async def _check_credential(self, identity: Identity) -> None:
        async with self._database.transaction() as tx:
            await access.role_of(tx, identity, access.ANYONE)


def _own_key(values: Sequence[str]) -> str | None:
    with suppress(Problem):
        return from_header(values).text
    return None


def _faults(schemas: ToolSchemas | None, arguments: bytes) -> list[str]:
    return schemas.faults(arguments) if schemas else []


def _passed(request: Request) -> Headers:
    """The client's own headers, which may choose the tools that it sees."""
    return tuple(pair for pair in request.headers if not pair[0].startswith("mcp-"))
