"""The start of an approved effect, when all that its approval rests on is checked again."""

from gateway.engine.admission.rules import Admission, Case, Verdict
from gateway.model import reviews
from gateway.model.changes import approvals
from gateway.model.decisions import Decision, Rule
from gateway.store import approvers
from gateway.store.postgres.database import Transaction


async def delay(
    tx: Transaction, case: Case, decision: Decision, wait_seconds: float
) -> Admission | None:
    """What keeps it pending for now. None where the decision takes its ordinary course."""
    effect, change = case.effect, None
    assert effect is not None
    if decision.allow:
        given = (each.credential_id for each in reviews.of(effect).given)
        standing = await approvers.standing(tx, given)
        change = approvals.recheck(effect, decision, standing, tx.now, wait_seconds)
    elif decision.rule == Rule.TOKEN_REVOKED:
        successor = await approvers.credential_in_use(tx, effect.credential_id)
        change = approvals.follow_rotation(effect, successor, tx.now) if successor else None
    return Admission(Verdict.FOUND, change.after, change) if change else None
