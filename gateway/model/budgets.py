"""Budgets: how much a caller may spend on a pattern of actions in a calendar period."""

import decimal
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import StrEnum

from msgspec import Struct

from gateway.model.effect import Effect
from gateway.model.states import Grounds, State

CALLS = "calls"
# Sums are never rounded.
EXACT = decimal.Context(prec=decimal.MAX_PREC)

# An effect uses its budgets for as long as it may have happened.
_HOLDING = frozenset({State.RUNNING, State.SUSPENDED, State.IN_DOUBT, State.SUCCEEDED})


class Window(StrEnum):
    MINUTE = "minute"
    HOUR = "hour"
    DAY = "day"
    WEEK = "week"
    MONTH = "month"

    def around(self, now: datetime) -> tuple[datetime, datetime]:
        """The start and end of the period, in UTC. A week starts on Monday."""
        minute = now.astimezone(UTC).replace(second=0, microsecond=0)
        day = minute.replace(hour=0, minute=0)
        if self is Window.MONTH:
            first = day.replace(day=1)
            return first, (first + timedelta(days=31)).replace(day=1)
        start = {
            Window.MINUTE: minute,
            Window.HOUR: minute.replace(minute=0),
            Window.DAY: day,
            Window.WEEK: day - timedelta(days=day.weekday()),
        }[self]
        return start, start + timedelta(**{f"{self}s": 1})


class Budget(Struct, frozen=True, omit_defaults=True):
    field: str  # or CALLS
    limit: Decimal
    window: Window
    by_user: bool = False  # each of the caller's users has the whole of it

    def __str__(self) -> str:
        return f"{self.field}={self.limit:f}/{self.window}{'/user' * self.by_user}"


def end_of(meter: str) -> datetime:
    """When its period ends. `Grant.meter` makes the name."""
    name, _, start = meter.rpartition(" ")
    return Window(name.rpartition("/")[2]).around(datetime.fromisoformat(f"{start}Z"))[1]


def movement(before: Effect | None, after: Effect) -> dict[str, Decimal]:
    """What a write adds to each meter. Use follows from state, so it is refunded exactly once."""
    moved: dict[str, Decimal] = {}
    if before is not None and before.state is State.SUCCEEDED and after.grounds is Grounds.UNDONE:
        return moved  # or an agent could spend without end, by undoing
    for effect, apply in ((after, EXACT.add), (before, EXACT.subtract)):
        if effect is not None and effect.state in _HOLDING:
            for charge in effect.charges:
                moved[charge.meter] = apply(moved.get(charge.meter, 0), charge.amount)
    return {meter: amount for meter, amount in moved.items() if amount}
