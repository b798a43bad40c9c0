"""Observe mode: a call is admitted as any other, and then forwarded whatever that said. No I/O."""

import os
from typing import Any

from msgspec.structs import replace

from gateway.engine.admission import rules
from gateway.engine.admission.matching import Match
from gateway.engine.admission.rules import Admission, Case, Kind, Verdict
from gateway.model import receipts
from gateway.model.call import Call
from gateway.model.changes import observed
from gateway.model.changes.claims import ClaimContext
from gateway.model.decisions import Decision
from gateway.model.effect import Effect
from gateway.model.observations import Would
from gateway.model.problems import Code, Problem
from gateway.model.receipts import Type
from gateway.model.states import State


def applies(case: Case) -> bool:
    """What was promised of a key while it was enforced still holds, and so does a rejection."""
    effect, intent = case.effect, case.call.intent
    if not case.call.terms.observed or case.kind is Kind.RECOVER:
        return False
    if intent is not None and (effect or intent).rejections:
        return False
    return effect is None or case.kind is Kind.NEW or effect.terms.observed


def without_header_key(case: Case) -> Call | None:
    """Where that key leads to another request, the call goes by its business key, to spend it."""
    call, effect = case.call, case.effect
    if effect is None or case.match.by_business_key or not applies(case):
        return None
    assert call.intent is not None
    if call.intent.business is None or not (case.kind is Kind.MISMATCH or effect.replaced):
        return None
    code = Code.PAYLOAD_MISMATCH if case.kind is Kind.MISMATCH else Code.CANCELLED
    intent = replace(call.intent, header_keys=(), older_key=None)
    return replace(call, intent=intent, objection=(code, "Its header's key has been used."))


def read(case: Case, enforced: Admission, decision: Decision, context: ClaimContext) -> Admission:
    if case.waited:
        return Admission(Verdict.READ)  # a stream that is checked again
    facts = _facts(case, enforced, decision)
    receipt = receipts.of_refusal(
        Type.OBSERVED, context.now, case.call, None, context.secret, **facts
    )
    return replace(rules.answer(case, context), receipt=receipt)


def write(
    case: Case, enforced: Admission, decision: Decision, context: ClaimContext
) -> tuple[Case, Admission]:
    """The case that the call is forwarded as, and its admission."""
    facts, effect, now = _facts(case, enforced, decision), case.effect, context.now
    if enforced.verdict is Verdict.STARTED:
        return case, _with(enforced, facts)
    if first := rules.make_way(case, now):
        return case, first
    if effect is not None and case.kind is not Kind.NEW:
        assert case.call.intent is not None
        # Another request can take a header's key over, but not a business key with it.
        is_its_own = case.kind is Kind.REPLAY or not case.call.intent.business
        if case.is_own and case.kind is Kind.REPLAY and effect.state is State.IN_DOUBT:
            again = observed.next_attempt(effect, case.call.identity, context)
            return case, _with(
                Admission(Verdict.STARTED, again.after, again), facts | {"repeats": effect.id}
            )
        if change := observed.before_repeat(effect, is_its_own, now):
            return case, Admission(Verdict.AGAIN, change=change)
        if not (is_its_own and effect.can_start_again):
            case, facts = _apart(case, effect), facts | {"repeats": effect.id}
    return case, _with(rules.start(case, context), facts)


def _facts(case: Case, enforced: Admission, decision: Decision) -> dict[str, Any]:
    """What enforcing would have done."""
    verdict, would, rule = enforced.verdict, str(Would.SEND), None
    if isinstance(verdict, Problem):
        would, rule = verdict.code, verdict.members.get("rule")
    elif case.kind is Kind.MISMATCH:
        would = Code.PAYLOAD_MISMATCH
    elif case.kind is Kind.REPLAY:
        would = Would.REPLAY
    elif verdict is Verdict.FOUND:
        would, rule = Code.APPROVAL_PENDING, decision.rule
    return {"observed": True, "would": would} | ({"rule": rule} if rule else {})


def _apart(case: Case, first: Effect) -> Case:
    """As an effect of its own, under its header's key if that is unused."""
    intent = case.call.intent
    assert intent is not None
    unused = intent.header_keys[-1:] if case.match.by_business_key else ()
    digest = unused[0] if unused else os.urandom(32)
    terms = replace(case.call.terms, repeats=first.id if first.state is not State.FAILED else None)
    call = replace(case.call, terms=terms, intent=replace(intent, key="", key_digest=digest))
    return Case(Kind.NEW, call, None, Match(call))


def _with(started: Admission, facts: dict[str, Any]) -> Admission:
    assert started.change is not None
    receipt = replace(started.change.receipt, facts=started.change.receipt.facts | facts)
    return replace(started, change=replace(started.change, receipt=receipt))
