"""Deciding calls from what a transaction has just read. No decision outlives its transaction."""

import asyncio
from collections.abc import Sequence
from datetime import datetime

from gateway.authority import bundles, inputs
from gateway.authority.engines import Deferred, PolicyEngine
from gateway.authority.wasm import WasmPolicy
from gateway.config.settings import Policy
from gateway.model.decisions import Decision, Question, Rule, deny
from gateway.store import policies
from gateway.store.database import Database
from gateway.store.standing import Standing

# Work on a larger request is kept off the event loop.
LARGE_BYTES = 128 * 1024
# Longer than any transaction that could still be using a replaced version.
_RETIREMENT_SECONDS = 30


class PolicyChanged(Exception):
    """The active version is not loaded. Leave the lock, `refresh`, and begin again."""


class Judge:
    def __init__(self, settings: Policy, database: Database) -> None:
        self._settings = settings
        self._database = database
        self._version: str | None = None
        self._engine: PolicyEngine | None = None
        self._loading = asyncio.Lock()
        self._retiring: set[asyncio.Task[None]] = set()

    async def refresh(self) -> None:
        async with self._loading:
            async with self._database.transaction() as tx:
                version = await policies.active(tx)
                if self._engine is not None and version == self._version:
                    return
                bundle = await policies.bundle(tx, version) if version else b""
            timeout_seconds = self._settings.timeout_seconds
            if version is None:
                engine = await asyncio.to_thread(WasmPolicy.default, timeout_seconds)
            else:
                engine = await asyncio.to_thread(bundles.load, version, bundle, timeout_seconds)
            if self._engine is not None:
                task = asyncio.create_task(_retire(self._engine))
                self._retiring.add(task)
                task.add_done_callback(self._retiring.discard)
            self._version, self._engine = version, engine

    def hear(self, standing: Standing, now: datetime) -> "Hearing":
        if self._engine is None or standing.policy_digest != self._version:
            raise PolicyChanged
        return Hearing(self._engine, standing, now)

    async def close(self) -> None:
        for task in self._retiring:
            task.cancel()
        await asyncio.gather(*self._retiring, return_exceptions=True)
        if self._engine is not None:
            await self._engine.close()


class Hearing:
    """One transaction's view of authority, with the policy that it found active."""

    def __init__(self, engine: PolicyEngine, standing: Standing, now: datetime) -> None:
        self.policy_digest = engine.digest
        self._engine, self._standing, self._now = engine, standing, now

    async def decide(self, questions: Sequence[Question]) -> list[Decision | Deferred]:
        found: list[Decision | Deferred | None] = [
            self._refusal(question) or (Deferred.SLOW if question.call.size > LARGE_BYTES else None)
            for question in questions
        ]
        asked = [
            question for question, early in zip(questions, found, strict=True) if early is None
        ]
        decided = await self._engine.decide(list(map(self.document, asked))) if asked else ()
        answers = map(self._checked, asked, decided)
        return [next(answers) if early is None else early for early in found]

    async def decide_patiently(self, question: Question) -> Decision:
        if refusal := self._refusal(question):
            return refusal
        document = await asyncio.to_thread(self.document, question)
        decision = self._checked(question, await self._engine.decide_patiently(document))
        assert isinstance(decision, Decision)
        return decision

    async def decide_one(self, question: Question) -> Decision:
        (decision,) = await self.decide([question])
        return decision if isinstance(decision, Decision) else await self.decide_patiently(question)

    def document(self, question: Question) -> bytes:
        holder = self._standing.holders[question.call.identity.credential_id]
        return inputs.document(
            question, holder.role, holder.grants, self._now, self._engine.reads_request
        )

    def _refusal(self, question: Question) -> Decision | None:
        call = question.call
        holder = self._standing.holders.get(call.identity.credential_id)
        if holder is not None and holder.caller_revoked:
            return deny(Rule.CALLER_REVOKED, f"The caller {call.identity.caller} is revoked.")
        if holder is None or holder.credential_revoked:
            return deny(Rule.TOKEN_REVOKED, "This token is revoked. Use the one that replaced it.")
        if call.tool in self._standing.paused:
            return deny(Rule.TOOL_PAUSED, f"An operator has paused the tool {call.tool}.")
        return None

    def _checked(self, question: Question, decision: Decision | Deferred) -> Decision | Deferred:
        if isinstance(decision, Deferred) or not decision.allow or decision.grant is None:
            return decision
        grants = self._standing.holders[question.call.identity.credential_id].grants
        if any(grant.id == decision.grant for grant in grants):
            return decision
        return deny(Rule.POLICY_ERROR, "The policy names a grant that this caller does not hold.")


async def _retire(engine: PolicyEngine) -> None:
    try:
        await asyncio.sleep(_RETIREMENT_SECONDS)
    finally:
        await engine.close()
