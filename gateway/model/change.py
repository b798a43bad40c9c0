"""A change: an effect's next row, with the receipt and the payload that commit together with it."""

from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gateway.model.effect import Effect
from gateway.model.problems import damaged
from gateway.model.receipts import BY_OPERATOR, Receipt, Type, of_key
from gateway.model.states import CORRECTIONS, MOVES, State


class Change(Struct, frozen=True):
    """It takes hold only if the stored row is still `before`."""

    before: Effect | None
    after: Effect
    receipt: Receipt
    payload: bytes | None

    @property
    def is_routine(self) -> bool:
        """Whether it is on the way of a first attempt that succeeds."""
        fresh = self.before is None or self.before.state is State.RUNNING
        return fresh and self.after.state in (State.RUNNING, State.SUCCEEDED)


def change(
    before: Effect | None,
    after: Effect,
    now: datetime,
    kind: Type,
    payload: bytes | None = None,
    **facts: Any,
) -> Change:
    """The one way to make a change, so that none escapes the table of moves or its receipt."""
    if after.unreadable:
        raise damaged(after)
    state = before.state if before else None
    is_superseded = kind is Type.CORRECTED or bool(
        kind is Type.REOPENED and before and before.undone_by
    )
    moves = {CORRECTIONS.get(state)} if is_superseded else {state, *MOVES[state]}
    if after.state not in moves:
        raise AssertionError(f"an effect cannot move from {state} to {after.state}")
    ended_at = after.ended_at if after.state is state else None
    after = replace(after, revision=next_revision(before), updated_at=now, ended_at=ended_at)
    return Change(before, after, receipt_of(kind, after, facts), payload)


def next_revision(effect: Effect | None) -> int:
    return effect.revision + 1 if effect else 1


def receipt_of(kind: Type, effect: Effect, facts: dict[str, Any]) -> Receipt:
    """The receipt of the write that produced `effect`."""
    facts = {
        **of_key(effect),
        "state": effect.state,
        "action": effect.action,
        "attempt": effect.attempt,
        "grounds": effect.grounds,
        "needs_operator": effect.needs_operator or None,
        "user_id": effect.user_id,
        "observed": effect.terms.observed or None,
        "trace_id": effect.trace_id,
        "run": effect.id if effect.is_run else effect.run,
        **facts,
    }
    if undo := effect.terms.undo:
        facts |= {"undoes": undo.effect, "recall": undo.recall, "operator": undo.operator}
        facts["undoes_generation"] = undo.generation or None
    # A restore rebuilds budgets, upstream keys and the turns of business keys from these.
    if effect.follows and effect.revision == 1:
        facts |= {"follows": effect.follows, "rejections": list(effect.rejections) or None}
    if effect.charges and kind in (Type.ADMITTED, Type.CORRECTED):
        facts["charges"] = [charge.text for charge in effect.charges]
    if effect.state is State.RELEASED and kind in BY_OPERATOR:
        facts["generation"] = effect.generation
    return Receipt(
        kind,
        effect.updated_at,
        {name: value for name, value in facts.items() if value is not None},
        effect.caller,
        effect.tool,
        effect.id,
        effect.revision,
    )
