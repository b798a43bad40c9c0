"""What policy is asked, and what it answers."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from gateway.model import reviews
from gateway.model.call import Call
from gateway.model.effect import Approval, Charge, Effect, Need
from gateway.model.problems import Code, Problem


class Phase(StrEnum):
    ADMIT = "admit"  # an attempt is about to start
    COMMIT = "commit"  # a SQL tool's transaction is about to commit
    REPLAY = "replay"  # the key is in use, and its caller asks what became of it
    READ = "read"
    LIST = "list"  # whether to show the caller an MCP tool; there are no arguments yet


class Question(Struct, frozen=True):
    phase: Phase
    call: Call
    approval: Approval | None = None
    spent: frozenset[str] = frozenset()  # grants to leave out, since their budgets have no room
    charges: tuple[Charge, ...] | None = None  # at a commit: what its admission reserved


# An unknown member is an error: a misspelt `approval_required` must not let a call through.
class Decision(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    allow: bool
    grant: str | None = None
    approval_required: bool = False  # counts only beside `allow`
    # It goes into receipts, so it is a name and not a text.
    rule: Annotated[str, Meta(pattern=r"\A[\w./:-]{1,100}\Z")] | None = None
    reason: str | None = None
    # The rest is the grants' word, never the policy's. With no need, any one approver will do.
    limited_by: tuple[str, ...] = ()  # other grants whose limits hold too
    approvers: tuple[Need, ...] = ()  # of all these grants
    needs: tuple[Need, ...] = ()  # those of them that this decision asks for

    def rests_on(self, grant_id: str) -> bool:
        return grant_id == self.grant or grant_id in self.limited_by


class Rule(StrEnum):
    """The rules that the gateway itself applies, whatever the policy says."""

    CALLER_REVOKED = "gateway.caller_revoked"
    TOKEN_REVOKED = "gateway.token_revoked"
    USER_REVOKED = "gateway.user_revoked"
    TOOL_PAUSED = "gateway.tool_paused"
    TOOL_MOVED = "gateway.tool_moved"
    UNDO = "gateway.undo"
    UNGUARDED = "gateway.unguarded"
    ACTS_AS_ANOTHER = "gateway.acts_as_another"
    UNMATCHED = "gateway.unmatched"
    ODD_FIELD = "gateway.odd_field"
    BUDGET = "gateway.budget"
    APPROVAL = "gateway.approval"
    AFTER_REJECTION = "gateway.after_rejection"
    RUN_SUPERSEDED = "gateway.run_superseded"
    RUN_RECORD = "gateway.run_record"
    UNDEFINED = "gateway.policy_undefined"
    POLICY_ERROR = "gateway.policy_error"
    POLICY_UNAVAILABLE = "gateway.policy_unavailable"


_CODES: dict[str | None, Code] = {
    Rule.CALLER_REVOKED: Code.UNAUTHENTICATED,
    Rule.TOKEN_REVOKED: Code.UNAUTHENTICATED,
    Rule.USER_REVOKED: Code.UNAUTHENTICATED,
    Rule.POLICY_UNAVAILABLE: Code.UNAVAILABLE,
}
MAX_REASON_LENGTH = 2000
APPROVE_OVER = "approve_over"  # the rule of a grant's threshold, in the default policy too


def deny(rule: Rule, reason: str) -> Decision:
    return Decision(False, rule=rule, reason=reason)


def at_commit(call: Call, claimed: Effect) -> Question:
    """The second check, for an attempt that commits only with the gateway's word."""
    if call.is_read:
        return Question(Phase.READ, call, claimed.approval)
    return Question(Phase.COMMIT, call, claimed.approval, charges=claimed.charges)


def lacks_approval(allowed: Decision, effect: Effect | None) -> bool:
    return allowed.approval_required and not (effect and reviews.is_approved(effect, allowed.needs))


def confirm(decision: Decision, claimed: Effect) -> Decision:
    """A second allowance counts only if it asks for no approval that the first did not have."""
    if decision.allow and lacks_approval(decision, claimed):
        return deny(Rule.APPROVAL, "The call has come to need approval since it was admitted.")
    return decision


def code(denial: Decision) -> Code:
    return _CODES.get(denial.rule, Code.DENIED)


def problem(denial: Decision, effect: Effect | None) -> Problem:
    named = f" by the rule {denial.rule}" if denial.rule else ""
    detail = (denial.reason or f"The policy refuses this call{named}.")[:MAX_REASON_LENGTH]
    if code(denial) is Code.UNAUTHENTICATED:
        return Problem(Code.UNAUTHENTICATED, detail)
    if effect is not None:
        detail += f" The effect under this key is {effect.state_in_words}."
    return Problem(code(denial), detail, effect, rule=denial.rule)
