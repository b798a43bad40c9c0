"""A SQL tool's attempt: its statement, a second check of authority, the outcome and the receipt
commit as one transaction."""

import time

from msgspec.structs import replace

from gateway.authority.judge import Judge, PolicyChanged
from gateway.model import decisions, outcomes
from gateway.model.call import Call
from gateway.model.decisions import Decision, Phase, Question, Rule, deny
from gateway.model.effect import Effect
from gateway.model.grants import Grant, is_live
from gateway.model.outcomes import Outcome
from gateway.model.states import Grounds, State
from gateway.store import effects, privileges, standing
from gateway.store.database import Lock, StoreError
from gateway.tools.replies import Rest, Sent, once
from gateway.tools.sql import SqlCarrier, StatementFailed


async def run(
    carrier: SqlCarrier,
    judge: Judge,
    call: Call,
    claimed: Effect,
    deadline: float,
    max_answer_bytes: int,
) -> tuple[Sent, Effect | None]:
    """The effect, if it committed. Otherwise the outcome is still to be settled."""
    while True:
        try:
            try:
                return await _commit(carrier, judge, call, claimed, deadline, max_answer_bytes)
            except PolicyChanged:
                await judge.refresh()
        except StatementFailed as failure:
            return Sent(failure.outcome), None
        except StoreError as error:
            # Also right where the commit's outcome is unknown: the release is guarded by the same
            # row, so it waits for that commit and gives way to it.
            return Sent(Outcome(State.RELEASED, Grounds.ROLLED_BACK, note=str(error))), None


async def _commit(
    carrier: SqlCarrier,
    judge: Judge,
    call: Call,
    claimed: Effect,
    deadline: float,
    max_answer_bytes: int,
) -> tuple[Sent, Effect]:
    async with carrier.database.transaction(by_index=False) as tx:
        execute = carrier.execute_read_only if call.is_read else carrier.execute
        try:
            answer = await execute(tx, call, deadline - time.monotonic())
        except StatementFailed as failure:
            if failure.outcome.state is State.FAILED:
                tx.vouch()  # the refusal is final, so the rows that caused it must be too
            raise
        await privileges.take_in_hand(tx, claimed)
        await tx.lock(Lock.SHARED)
        found = await standing.read(tx, None, [call.identity.credential_id])
        hearing = judge.hear(found, tx.now)
        phase = Phase.READ if call.is_read else Phase.COMMIT
        decision = await hearing.decide_one(Question(phase, call, claimed.approval))
        if decision.allow:
            decision = confirm(decision, claimed, found.holders[call.identity.credential_id].grants)
        facts = {"policy_digest": hearing.policy_digest}
        if not decision.allow:
            note = decisions.problem(decision, None).detail
            denial = {**facts, "rule": decision.rule}
            raise StatementFailed(Outcome(State.RELEASED, Grounds.DENIED, note=note, facts=denial))

        outcome = Outcome(
            State.SUCCEEDED,
            Grounds.TOOL_ANSWERED,
            answer.start(max_answer_bytes),
            facts={**facts, "grant_id": decision.grant},
        )
        change = outcomes.settle(claimed, claimed, outcome, tx.now)
        assert change is not None
        if await effects.write(tx, [change]) != [True]:
            note = "Another replica took the effect over, so this attempt was rolled back."
            raise StatementFailed(Outcome(State.RELEASED, Grounds.ROLLED_BACK, note=note))
    remainder = answer.body[max_answer_bytes:]
    return Sent(outcome, Rest(once(remainder), lambda: None) if remainder else None), change.after


def confirm(decision: Decision, claimed: Effect, grants: list[Grant]) -> Decision:
    """An allowance counts only if it asks for nothing that the admission did not provide."""
    if decision.approval_required and claimed.approval is None:
        return deny(Rule.APPROVAL, "The call has come to need approval since it was admitted.")
    if not any(grant.id == decision.grant and grant.budgets for grant in grants):
        return decision
    # An older grant that had no budget left is named again now. The one that paid is what counts.
    if is_live(claimed.grant_id, grants):
        return replace(decision, grant=claimed.grant_id)
    return deny(Rule.BUDGET, "Its grant ended, and it has not been counted against another's.")
