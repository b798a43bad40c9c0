"""What a look-up returns.

Workflow engines store these classes by their import path, so they stay in this module.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

_HAPPENED = {"succeeded": True, "failed": False, "released": False, "cancelled": False}
_FINAL_VERDICTS = {"undone", "nothing_to_undo", "impossible"}


@dataclass(frozen=True, slots=True)
class Effect:
    id: str
    state: str  # a later gateway may know more states than this release does
    tool: str
    key: str | None  # None once erased
    fields: Mapping[str, Any] = field(repr=False)  # all that the gateway said

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        return cls(fields["id"], fields["state"], fields["tool"], fields.get("key"), fields)

    @property
    def happened(self) -> bool | None:
        """None where that is not known, or not decided yet. An undo leaves it True."""
        if self.fields.get("conflict"):
            return None
        return _HAPPENED.get(self.state)

    @property
    def undone_by(self) -> str | None:
        """The id of its undo, once that has succeeded."""
        return self.fields.get("undone_by")

    @property
    def undoes(self) -> str | None:
        """For an undo, the id of the effect that it takes back."""
        return self.fields.get("undoes")

    @property
    def corrected(self) -> bool:
        """Whether an operator has superseded an earlier outcome, which you may have been told."""
        return self.fields.get("grounds") == "corrected"

    @property
    def rejection(self) -> str | None:
        """The reason of the approver who rejected it."""
        reason: str | None = (self.fields.get("review") or {}).get("rejection")
        return reason


@dataclass(frozen=True, slots=True)
class Reconciliation:
    differences: int
    counts: Mapping[str, int]
    rows: Sequence[Mapping[str, Any]] = field(repr=False)  # each with its `verdict`
    unmentioned: Sequence[Mapping[str, Any]] = field(repr=False)

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        return cls(fields["differences"], fields["counts"], fields["rows"], fields["unmentioned"])


@dataclass(frozen=True, slots=True)
class Left:
    """An effect of a recall that stands, or may stand."""

    effect_id: str
    action: str | None
    verdict: str
    why: str | None
    undo_id: str | None

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        return cls(*map(fields.__getitem__, ("effect_id", "action", "verdict", "why", "undo_id")))


@dataclass(frozen=True, slots=True)
class Recall:
    """The undoing of a run or of another source's effects, or the plan for it."""

    id: str | None  # None in a plan that has never been carried out
    active: bool  # the gateway is going on with it
    counts: Mapping[str, int]  # of effects, by verdict
    left: Sequence[Left] = field(repr=False)  # in a plan, or while it is active, only the first
    fields: Mapping[str, Any] = field(repr=False)  # all that the gateway said

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        left = [Left.of(each) for each in fields["left"]]
        return cls(fields["id"], fields["active"], fields["counts"], left, fields)

    @property
    def since(self) -> str | None:
        """Its start as a time. Start a plan with this, since an age such as "1h" moves on."""
        found: str | None = self.fields["since"]
        return found

    @property
    def finished(self) -> bool:
        """Whether all is undone that can be. What cannot be is in `left`."""
        verdicts = {verdict for verdict, count in self.counts.items() if count}
        return bool(self.id) and not self.active and verdicts <= _FINAL_VERDICTS

    def __str__(self) -> str:
        counted = [f"{n} {verdict.replace('_', ' ')}" for verdict, n in self.counts.items() if n]
        return ", ".join(counted) or "no effects"
