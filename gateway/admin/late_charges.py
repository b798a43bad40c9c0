"""Budgets for an effect that was never admitted, and that an operator now records as done."""

from decimal import Decimal

from gateway.authority.budgets import BudgetReservations, amount_of
from gateway.engine.capacity import aside
from gateway.model import grants
from gateway.model.effect import Charge, Effect
from gateway.model.messages import Request
from gateway.model.request.content import Content
from gateway.model.request.stored import stored_content
from gateway.store import authority, effects
from gateway.store.postgres.database import Transaction


async def of_effect(tx: Transaction, effect: Effect) -> tuple[Charge, ...]:
    """What it takes from the budgets that bind its action now. Their meters are then locked."""
    own = await authority.unlifted_grants(tx, [effect.caller])
    live = [grant for grant in own if grant.live(tx.now)]
    action = effect.action or f"{effect.tool}.*"
    groups = grants.deciding_grants(action, live, grants.still_binding(own, tx.now))
    paying = [grant for group in groups for grant in group if grant.budgets]
    if not paying:
        return ()
    content = await _content(tx, effect)
    amounts: dict[str, tuple[str, Decimal]] = {
        grant.meter(budget, tx.now, effect.user_id): (grant.id, amount)
        for grant in paying
        for budget in grant.budgets
        if (amount := amount_of(budget, content)) is not None
    }
    BudgetReservations.queue_lock(tx, [(grant, effect.user_id) for grant in paying])
    return tuple(Charge(payer, meter, amount) for meter, (payer, amount) in amounts.items())


async def _content(tx: Transaction, effect: Effect) -> Content | None:
    (stored,) = await effects.payloads(tx, [(effect.id, effect.request_revision)])
    if stored is None:
        return None
    parsed = stored_content(Request.unpack(stored), effect.terms)
    return await aside(parsed.size, parsed.get)
