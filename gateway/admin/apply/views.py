"""What `apply` shows of a plan."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC

from pydantic import BaseModel, Field

from gateway.admin.apply.file import CallerEntry
from gateway.admin.apply.plan import Regrouping, Step
from gateway.admin.subject_links import Subject
from gateway.admin.views import Barrier, NewToken
from gateway.model.grant_text import GrantTerms
from gateway.model.grants import Caller, Grant
from gateway.model.receipts import Type
from gateway.store.subject_links import SubjectLink


class ChangeView(BaseModel):
    type: Type = Field(description="Of its receipt.")
    caller: str
    text: str = Field(description="What is added, changed or ended.")
    line: int | None = Field(description="Null for what the file lacks.")
    grant_id: str | None = Field(description="In a plan, a new grant has none yet.")


class Applied(Barrier):
    """`running` and `in_doubt` are the effects of the callers that lost any authority."""

    differs: bool = Field(description="Whether there are `changes`.")
    changes: list[ChangeView]
    kept: list[ChangeView] = Field(description="The further changes that `prune` would make.")
    warnings: list[str]
    tokens: list[NewToken] = Field(default=[], description="Of new callers. None in a plan.")


def described(steps: Iterable[Step], new_ids: Mapping[int, str]) -> list[ChangeView]:
    """By caller, with an edited grant next to its successor. `new_ids` is by a step's position."""
    found = []
    for position, step in enumerate(steps):
        what, (kind, text) = step.what, _worded(step)
        grant_id = what.id if isinstance(what, Grant) else new_ids.get(position)
        action = what.action if isinstance(what, Grant | GrantTerms) else ""
        view = ChangeView(
            type=kind, caller=step.caller, text=text, line=step.line, grant_id=grant_id
        )
        found.append((step.caller, action, position, view))
    return [view for *_, view in sorted(found)]


def _worded(step: Step) -> tuple[Type, str]:
    match what := step.what:
        case CallerEntry():
            groups = f", in {' and '.join(what.groups)}" if what.groups else ""
            token = "" if what.subjects else ", with a new token"
            return Type.CALLER_ADDED, f"caller, {what.role}{groups}{token}"
        case Caller():
            return Type.CALLER_REVOKED, f"caller, {what.role}, with all its grants"
        case Regrouping():
            old, new = (", ".join(each) or "none" for each in (what.caller.groups, what.groups))
            return Type.GROUPS_CHANGED, f"groups {old} -> {new}"
        case Subject():
            return Type.SUBJECT_LINKED, f"subject {what.subject} at {what.issuer}"
        case SubjectLink():
            return Type.SUBJECT_UNLINKED, f"subject {what.subject} at {what.issuer}"
        case GrantTerms():
            return Type.GRANT_ADDED, ", ".join(_terms(what))
        case Grant():
            damage = [f"{name} unreadable" for name in what.unreadable]
            return Type.GRANT_REVOKED, ", ".join([*_terms(GrantTerms.of(what)), *damage])


def _terms(terms: GrantTerms) -> Iterator[str]:
    yield f"grant {terms.action}"
    yield from (f"max {name}={limit:f}" for name, limit in sorted(terms.max.items()))
    yield from (f"approve over {name}={n:f}" for name, n in sorted(terms.approve_over.items()))
    if terms.approvers is not None:
        yield f"approvers {terms.approvers}"
    if terms.approvals > 1:
        yield f"{terms.approvals} approvals"
    yield from (f"budget {budget}" for budget in terms.budgets)
    if terms.expires_at is not None:
        yield f"expires {terms.expires_at.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
