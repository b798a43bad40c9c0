"""Reserving budgets for a batch, one call after another, with their meters locked."""

import math
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from typing import Self

from gateway.model.budgets import CALLS, EXACT, Budget
from gateway.model.call import Call
from gateway.model.decisions import Decision, Rule, deny, problem
from gateway.model.effect import Charge, Effect
from gateway.model.fields import field
from gateway.model.grants import Grant
from gateway.model.problems import Code, Problem
from gateway.store import meters
from gateway.store.database import Transaction


class Purse:
    def __init__(self, used: dict[str, Decimal], now: datetime) -> None:
        self._used, self._now = used, now

    @classmethod
    async def open(cls, tx: Transaction, grants: Iterable[Grant]) -> Self:
        ends = {
            budget.meter(grant.id, tx.now): budget.window.around(tx.now)[1]
            for grant in grants
            for budget in grant.budgets
        }
        return cls(await meters.open_and_lock(tx, ends), tx.now)

    def reserve(self, grant: Grant, call: Call, effect: Effect | None) -> tuple[Charge, ...]:
        """Take from all of the grant's budgets or, raising a problem, from none."""
        charges = self.price(grant, call, effect)
        for charge in charges:
            self._used[charge.meter] = EXACT.add(self._used[charge.meter], charge.amount)
        return charges

    def price(self, grant: Grant, call: Call, effect: Effect | None) -> tuple[Charge, ...]:
        """What the call would take. Raises a problem where there is no room for it."""
        charges = []
        for budget in grant.budgets:
            amount = 1 if budget.field == CALLS else field(budget.field).number(call.content)
            if amount is None or amount < 0:
                raise problem(_unmeasurable(grant, budget), effect)
            if amount > budget.limit:
                raise problem(_never_fits(grant, budget, Decimal(amount)), effect)
            meter = budget.meter(grant.id, self._now)
            if EXACT.add(self._used[meter], amount) > budget.limit:
                raise self._exhausted(grant, budget, Decimal(amount), self._used[meter], effect)
            charges.append(Charge(grant.id, meter, Decimal(amount)))
        return tuple(charges)

    def _exhausted(
        self, grant: Grant, budget: Budget, amount: Decimal, used: Decimal, effect: Effect | None
    ) -> Problem:
        _, ends_at = budget.window.around(self._now)
        left = max(EXACT.subtract(budget.limit, used), Decimal(0))
        return Problem(
            Code.BUDGET_EXHAUSTED,
            f"Grant {grant.id} has {left:f} left of its budget {budget}, and this call needs "
            f"{amount:f}. It starts afresh at {ends_at:%Y-%m-%dT%H:%MZ}; retry then with the "
            "same key.",
            effect,
            retry_after_seconds=math.ceil((ends_at - self._now).total_seconds()),
            rule=Rule.BUDGET,
        )


def _unmeasurable(grant: Grant, budget: Budget) -> Decision:
    return deny(
        Rule.BUDGET,
        f"Grant {grant.id} has the budget {budget}, so a call must give {budget.field} once, as "
        "a number from 0.",
    )


def _never_fits(grant: Grant, budget: Budget, amount: Decimal) -> Decision:
    return deny(
        Rule.BUDGET,
        f"This call needs {amount:f}, which is more than the whole of grant {grant.id}'s budget "
        f"{budget}. Waiting will not help; another grant could.",
    )
