"""What a look-up returns.

Workflow engines store these classes by their import path, so they stay in this module.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

_HAPPENED = {"succeeded": True, "failed": False, "released": False, "cancelled": False}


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
        """None where that is not known, or not decided yet."""
        if self.fields.get("conflict"):
            return None
        return _HAPPENED.get(self.state)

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
