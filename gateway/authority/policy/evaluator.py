"""Deciding calls from what a transaction has just read. No decision outlives its transaction."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import TypeVar

from gateway.authority.policy import bundles, documents
from gateway.authority.policy.engine import Deferred, PolicyEngine
from gateway.authority.policy.wasm import WasmPolicy
from gateway.config.policy import Policy
from gateway.model import patterns
from gateway.model.call import Call, Identity, Role, Unmatched, only_agents
from gateway.model.decisions import Decision, Phase, Question, Rule, deny
from gateway.model.grants import deciding_grants, hold_to_grants
from gateway.model.messages import header
from gateway.model.recalls import COMMAND_LINE
from gateway.model.request import ambiguity
from gateway.store import authority_snapshot, policies
from gateway.store.authority_snapshot import AuthoritySnapshot
from gateway.store.keys import Use
from gateway.store.postgres.database import Database, Lock, Transaction

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Work on a larger request is kept off the event loop.
LARGE_BYTES = 128 * 1024
# Longer than any transaction that could still be using a replaced version.
_RETIREMENT_SECONDS = 30
# A version that did not load is tried again: memory may come free, or its copy be mended.
_RELOAD_SECONDS = 5


class _PolicyChanged(Exception):
    """The active version is not loaded."""


class _Unloadable:
    """Stands in for a version that did not load. Falling back on another could allow more."""

    reads_request = False
    _REFUSAL = deny(
        Rule.POLICY_UNAVAILABLE,
        "The active policy cannot be loaded, so no call is let through. An operator must activate "
        "one that can: `effect-gateway policy show` says what is wrong.",
    )

    def __init__(self, digest: str) -> None:
        self.digest = digest
        self.retry_at = time.monotonic() + _RELOAD_SECONDS

    async def decide(self, inputs: Sequence[bytes]) -> Sequence[Decision]:
        return [self._REFUSAL] * len(inputs)

    async def decide_patiently(self, document: bytes, seconds: float) -> Decision:
        return self._REFUSAL

    async def close(self) -> None:
        pass


async def open_engine(settings: Policy, database: Database, version: str | None) -> PolicyEngine:
    if settings.opa is not None:
        from gateway.authority.policy.opa_server import ServerPolicy

        return ServerPolicy(settings.opa, settings.timeout_seconds)
    if version is None:
        return await asyncio.to_thread(WasmPolicy.default)
    async with database.transaction() as tx:
        bundle = await policies.bundle(tx, version)
    try:
        return await asyncio.to_thread(bundles.load, version, bundle)
    except Exception as error:  # whatever it is, the API must stay up for the next activation
        log.error("policy %s cannot be loaded, so every call is refused: %s", version[:12], error)
        return _Unloadable(version)


class PolicyEvaluator:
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
            if self._holds(version):
                return
            engine = await open_engine(self._settings, self._database, version)
            if self._engine is not None:
                task = asyncio.create_task(_retire(self._engine))
                self._retiring.add(task)
                task.add_done_callback(self._retiring.discard)
            self._version, self._engine = version, engine

    async def lock_and_read(
        self,
        tx: Transaction,
        identities: Collection[Identity],
        actions: Collection[str],
        keys: Mapping[bytes, Use] | None = None,
        owner: str | None = None,
    ) -> "Evaluation":
        """How every decision begins, in one round trip. No change of authority can commit between
        this and the end of `tx`. Run that transaction under `retry_on_new_policy`."""
        tx.queue_lock(Lock.SHARED)
        snapshot = await authority_snapshot.read(tx, owner, identities, keys, actions=actions)
        if self._engine is None or not self._holds(snapshot.policy_digest):
            raise _PolicyChanged
        return Evaluation(self._engine, snapshot, tx.now, self._settings)

    async def retry_on_new_policy(self, transaction: Callable[[], Awaitable[Result]]) -> Result:
        """A version is loaded outside the lock, and the transaction then begins again."""
        while True:
            try:
                return await transaction()
            except _PolicyChanged:
                await self.refresh()

    def _holds(self, version: str | None) -> bool:
        engine = self._engine
        if isinstance(engine, _Unloadable) and time.monotonic() > engine.retry_at:
            return False
        return engine is not None and (version == self._version or self._settings.opa is not None)

    async def close(self) -> None:
        for task in self._retiring:
            task.cancel()
        await asyncio.gather(*self._retiring, return_exceptions=True)
        if self._engine is not None:
            await self._engine.close()


def revocation(snapshot: AuthoritySnapshot, identity: Identity) -> Decision | None:
    caller = snapshot.callers.get(identity.credential_id)
    if caller is not None and caller.caller_revoked:
        return deny(Rule.CALLER_REVOKED, f"The caller {identity.caller} is revoked.")
    if caller is None or caller.credential_revoked:
        return deny(
            Rule.TOKEN_REVOKED,
            "This token is revoked, or its subject is unlinked. Use the one that replaced it.",
        )
    if identity.user_id is not None and snapshot.users[identity.user_id]:
        return deny(Rule.USER_REVOKED, "The access of this token's user is revoked.")
    if identity.user_id is not None and caller.role is not Role.AGENT:
        return deny(Rule.TOKEN_REVOKED, only_agents(identity, caller.role))
    return None


class Evaluation:
    """One transaction's view of authority, with the policy that it found active."""

    def __init__(
        self, engine: PolicyEngine, snapshot: AuthoritySnapshot, now: datetime, settings: Policy
    ) -> None:
        self.policy_digest = engine.digest
        self.snapshot, self._engine, self._now = snapshot, engine, now
        self._local = documents.local_time(now, settings.timezone) if engine.reads_request else None
        self._offers: dict[
            tuple[str, tuple[str, ...], frozenset[str]], documents.OfferedGrants
        ] = {}
        # One deadline for all its questions, since a revocation waits for the whole transaction.
        self._timeout_seconds = settings.timeout_seconds
        self._deadline = time.monotonic() + settings.timeout_seconds

    async def decide(
        self, questions: Sequence[Question], patient: bool = False
    ) -> list[Decision | Deferred]:
        """Unless `patient`, a question that would hold up the others is deferred."""
        if patient:
            return [await self.decide_patiently(each) for each in questions]
        found: list[Decision | Deferred | None] = [
            self._before_policy(question)
            or (Deferred.SLOW if self._is_large(question.call) else None)
            for question in questions
        ]
        asked = [
            question for question, early in zip(questions, found, strict=True) if early is None
        ]
        decided = await self._engine.decide(list(map(self._document, asked))) if asked else ()
        answers = (
            each if isinstance(each, Deferred) else self._held_to_grants(question, each)
            for question, each in zip(asked, decided, strict=True)
        )
        return [next(answers) if early is None else early for early in found]

    async def decide_patiently(self, question: Question) -> Decision:
        if decision := self._before_policy(question):
            return decision
        document = await asyncio.to_thread(self._document, question)
        try:
            seconds = max(self._deadline - time.monotonic(), 0.001)
            decided = await self._engine.decide_patiently(document, seconds)
        except TimeoutError:
            return deny(
                Rule.POLICY_UNAVAILABLE,
                f"The policy did not decide this call within {self._timeout_seconds:g} seconds, "
                "so it was not let through.",
            )
        return await asyncio.to_thread(self._held_to_grants, question, decided)

    async def decide_all(self, questions: Sequence[Question]) -> list[Decision]:
        """For a transaction that serves one caller, and so holds no other up."""
        return [
            each if isinstance(each, Decision) else await self.decide_patiently(question)
            for question, each in zip(questions, await self.decide(questions), strict=True)
        ]

    def may_observe(self, call: Call, decision: Decision) -> bool:
        """Observing sets the policy and the limits aside, for a caller that may use the tool."""
        if not call.terms.observed or revocation(self.snapshot, call.identity):
            return False
        grants = self.snapshot.callers[call.identity.credential_id].grants
        may_use = decision.allow or any(
            grant.covers(call.action) or patterns.contains(grant.pattern.split(".")[0], call.tool)
            for grant in grants
        )
        return may_use and call.tool not in self.snapshot.paused

    def _document(self, question: Question) -> bytes:
        return documents.document(question, self._offer(question), self._now, self._local)

    def _offer(self, question: Question) -> documents.OfferedGrants:
        credential_id, actions = question.call.identity.credential_id, question.call.limited_as
        key = credential_id, actions, question.spent
        if key not in self._offers:
            caller = self.snapshot.callers[credential_id]
            self._offers[key] = documents.OfferedGrants(caller, actions, question.spent)
        return self._offers[key]

    def _is_large(self, call: Call) -> bool:
        # A small compressed body can hold a large document.
        return call.size > LARGE_BYTES or (
            self._engine.reads_request and bool(header(call.request.headers, "content-encoding"))
        )

    def _before_policy(self, question: Question) -> Decision | None:
        """What the gateway decides without the policy."""
        call = question.call
        who = call.identity
        if call.operator is not None:  # its caller and its user may well be revoked
            who = Identity(call.operator, who.credential_id)
        if who.credential_id != COMMAND_LINE and (revoked := revocation(self.snapshot, who)):
            return revoked
        if call.tool in self.snapshot.paused:
            return deny(Rule.TOOL_PAUSED, f"An operator has paused the tool {call.tool}.")
        if call.operator is not None:
            return Decision(True)
        held = self.snapshot.callers[call.identity.credential_id].grants
        if call.terms.undo is not None and all(each.action != call.action for each in held):
            return deny(Rule.UNDO, f"No live grant names {call.action}, and no * matches an undo.")
        if self._engine.reads_request and call.content.odd_names:
            why = ambiguity.odd_name(call.content.odd_names[0])
            return deny(Rule.ODD_FIELD, f"The policy may judge any field. {why}")
        if call.unmatched is not None and (cause := self._way_round(question, call.unmatched)):
            return deny(Rule.UNMATCHED, cause)
        if damaged := self._offer(question).damaged:
            reason = f"Grant {damaged[0].id} is damaged in the database. Ask an operator."
            return deny(Rule.POLICY_UNAVAILABLE, reason)
        return None

    def _way_round(self, question: Question, unmatched: Unmatched) -> str | None:
        call = question.call
        caller = self.snapshot.callers[call.identity.credential_id]
        own = {grant.id for grants in self._offer(question).deciding for grant in grants}
        is_limited = any(
            grant.is_limited and grant.id not in own
            for action in call.actions[1:]
            for grants in deciding_grants(action, caller.grants, caller.ended)
            for grant in grants
        )
        # A policy of one's own may judge that operation.
        if not (unmatched.is_refused or is_limited or self._engine.reads_request):
            return None
        for name, match in unmatched.above.items():
            start, _, end = match.rpartition("}")
            return (
                f"This write matches no operation, but the tool may take it for {name}. If that "
                f'is right, an operator sets its match to "{start}...}}{end}". If not, they add an '
                "operation for this path."
            )
        return f"This write matches no operation of {call.tool}. An operator can add one."

    def _held_to_grants(self, question: Question, decision: Decision) -> Decision:
        """Every decision of every engine passes here, so no policy lifts a grant's limit."""
        if not decision.allow:
            return decision
        call, no_room, offer = question.call, question.spent, self._offer(question)
        if decision.grant is not None and decision.grant not in offer.covers:
            reason = "The policy names a grant that this caller does not hold."
            return deny(Rule.POLICY_ERROR, reason)
        if question.phase is Phase.LIST:
            return decision  # a listing has no arguments to hold to the limits
        groups, needed = offer.deciding, offer.needed
        # A policy may also hold a call to a grant for other actions, to share that grant's budget.
        if named := [
            each for each in (decision.grant, *no_room) if not offer.covers.get(each, True)
        ]:
            live = self.snapshot.callers[call.identity.credential_id].grants
            groups = [*groups, borrowed := [each for each in live if each.id in named]]
            needed = needed.union(*(each.fields for each in borrowed))
        if (charges := question.charges) is not None:
            no_room = frozenset(e.id for group in groups for e in group if not e.is_paid(charges))
        return hold_to_grants(decision, groups, documents.numbers(call, needed), no_room, self._now)


async def _retire(engine: PolicyEngine) -> None:
    try:
        await asyncio.sleep(_RETIREMENT_SECONDS)
    finally:
        await engine.close()
