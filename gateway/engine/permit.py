"""The permit: authority is checked again while a receiver tool's own transaction is open."""

from collections.abc import Callable

from effect_client.protocol import tickets
from effect_client.protocol.tickets import BadTicket, Purpose, Ticket
from gateway.authority.policy.engine import Deferred
from gateway.authority.policy.evaluator import PolicyEvaluator
from gateway.config.remote import RemoteTool
from gateway.config.settings import Config
from gateway.engine import instruments, understand
from gateway.engine.admission.queue import AdmissionQueue, AdmissionRequest
from gateway.engine.capacity import API, Capacity, Slot
from gateway.engine.payloads import Payloads
from gateway.model import decisions
from gateway.model.change import Change
from gateway.model.changes import permits
from gateway.model.decisions import Decision
from gateway.model.effect import Effect, Recovery
from gateway.model.problems import Code, Problem
from gateway.model.states import Grounds
from gateway.store import effects, keys, search, ticket_keys
from gateway.store.postgres.batcher import Batcher
from gateway.store.postgres.database import Database
from gateway.tools import receiver


class Permitter:
    """Any replica gives any attempt its permit."""

    def __init__(
        self,
        config: Config,
        gateway_name: str,
        database: Database,
        evaluator: PolicyEvaluator,
        payloads: Payloads,
        capacity: Capacity,
        before_reloads: Callable[[str], list[RemoteTool]],
    ) -> None:
        self._before_reloads = before_reloads
        self._config, self._gateway_name, self._database = config, gateway_name, database
        self._evaluator, self._payloads, self._capacity = evaluator, payloads, capacity
        seconds = config.server.database_timeout_seconds
        self._claims: Batcher[str, tuple[Ticket, Effect]] = Batcher(
            self._read_claims, timeout_seconds=seconds
        )
        self._queue: AdmissionQueue[Effect] = AdmissionQueue(self._decide, evaluator, seconds)

    async def permit(self, token: str) -> Effect:
        """Returns once the permit is durable. Raises the problem where there is none."""
        ticket, claimed = await self._claims.submit(token)
        with self._capacity.slot(API, claimed.caller) as slot:
            return await self._queue.submit(await self._understand(ticket, claimed, slot))

    async def _understand(self, ticket: Ticket, claimed: Effect, slot: Slot) -> AdmissionRequest:
        stored = await self._payloads.request(claimed, slot)
        known = (self._config.tools.get(claimed.tool), *self._before_reloads(claimed.tool))
        tools = [each for each in known if isinstance(each, RemoteTool)]
        if stored is None or not tools:
            raise Problem(Code.CONFLICT, "This replica lacks the effect's request or its tool.")
        call = await understand.from_stored(claimed, stored, slot)
        assert claimed.deadline is not None
        # The tool has checked its request against the ticket, and here the ticket is checked
        # against what was admitted. So even a stolen ticket key commits nothing else.
        expected = (
            receiver.ticket(self._gateway_name, tool, claimed, call.request, claimed.deadline)
            for tool in tools
        )
        if ticket not in expected or claimed.terms.recovery is not Recovery.RECEIVER:
            raise Problem(Code.UNAUTHENTICATED, "The ticket is not that of the admitted request.")
        return AdmissionRequest(call, slot, claimed)

    async def _read_claims(self, tokens: list[str]) -> list[tuple[Ticket, Effect] | Problem]:
        async with self._database.transaction(lazy=True) as tx:
            live = await ticket_keys.live(tx)
            verified = [_verify(token, live) for token in tokens]
            ids = [each.effect_id for each in verified if isinstance(each, Ticket)]
            found = {effect.id: effect for effect in await search.by_ids(tx, ids)} if ids else {}
        results: list[tuple[Ticket, Effect] | Problem] = []
        for each in verified:
            if isinstance(each, Problem):
                results.append(each)
                continue
            effect = found.get(each.effect_id)
            obstacle = permits.obstacle(effect, each.attempt, tx.now)
            if obstacle and not permits.settles(effect, each.attempt):
                results.append(Problem(Code.CONFLICT, obstacle))
            else:
                results.append((each, found[each.effect_id]))
        return results

    async def _decide(
        self, requests: list[AdmissionRequest], patient: bool
    ) -> list[Effect | Deferred | Problem]:
        claims = [request.stored for request in requests if request.stored is not None]
        calls = [request.call for request in requests]
        results: list[Effect | Deferred | Problem] = []
        changes: dict[int, Change] = {}
        async with self._database.transaction(planned_once=True, lazy=True) as tx:
            evaluation = await self._evaluator.lock_and_read(
                tx,
                [call.identity for call in calls],
                {action for call in calls for action in call.limited_as},
                {claimed.key_digest: keys.Use.READ for claimed in claims},
            )
            latest = {effect.id: effect for effect in evaluation.snapshot.keys.effects.values()}
            questions = list(map(decisions.at_commit, calls, claims))
            decided = await evaluation.decide(questions, patient)
            for claimed, decision in zip(claims, decided, strict=True):
                current = latest.get(claimed.id)
                if obstacle := permits.obstacle(current, claimed.attempt, tx.now):
                    if current and permits.settles(current, claimed.attempt):
                        changes[len(results)] = permits.too_late(current, tx.now)
                    results.append(Problem(Code.CONFLICT, obstacle))
                elif isinstance(decision, Deferred):
                    results.append(decision)
                else:
                    assert current is not None
                    decision = decisions.confirm(decision, current)
                    change = permits.decide(current, decision, evaluation.policy_digest, tx.now)
                    changes[len(results)] = change
                    results.append(change.after if decision.allow else _denied(decision))
            write = await effects.write_with_commit(tx, list(changes.values()))
        for index, took_hold in zip(changes, write.took_hold, strict=True):
            if not took_hold:
                results[index] = Deferred.AGAIN
            elif changes[index].after.grounds is Grounds.PERMIT_TOO_LATE:
                instruments.recovered(changes[index])
        return results


def _verify(token: str, live: dict[str, str]) -> Ticket | Problem:
    try:
        key = live.get(tickets.signed_by(token))
        if key is None:
            raise BadTicket("The ticket's key is unknown or retired.")
        ticket = Ticket.verify(token, tickets.public_key(key))
        if ticket.purpose != Purpose.CALL:
            raise BadTicket("Only a call's ticket gets a permit.")
    except BadTicket as error:
        return Problem(Code.UNAUTHENTICATED, str(error))
    return ticket


def _denied(decision: Decision) -> Problem:
    """Always `denied`: it is the caller's authority that is lacking, and not the tool's."""
    return Problem(Code.DENIED, decisions.problem(decision, None).detail, rule=decision.rule)
