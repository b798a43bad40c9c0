"""Adding, revoking and listing grants."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import msgspec

from gateway.admin import barrier, callers, grant_warnings
from gateway.admin.views import BudgetView, GrantView, NewGrant, Revocation
from gateway.authority import tokens
from gateway.authority.access import ANYONE, AUDITORS, Access, record
from gateway.model import grant_text, grants
from gateway.model.call import Identity
from gateway.model.changes.actions import Actor
from gateway.model.grants import Grant
from gateway.model.problems import Code, Problem, invalid, shown
from gateway.model.receipts import Type
from gateway.store import authority, meters, search
from gateway.store.postgres.database import Database, Lock, Transaction

_CALLERS_AT_ONCE = 50  # a change of authority waits for them

Pairs = Iterable[tuple[str, str]]


async def add(
    access: Access,
    actor: Actor,
    caller: str,
    action: str,
    *,
    maxima: Pairs = (),
    approve_over: Pairs = (),
    budgets: Pairs = (),
    expires: str | None = None,
) -> NewGrant:
    grant_text.check_action(action)
    ceilings, thresholds = _limits(maxima), _limits(approve_over)
    allowances = tuple(grant_text.budget(*pair) for pair in budgets)
    if len({(each.field, each.window, each.by_user) for each in allowances}) < len(allowances):
        raise invalid("Two budgets have the same field and period. Give one.")
    async with access.changing_authority(actor) as tx:
        await callers.active(tx, caller)
        expires_at = None if expires is None else grant_text.expiry(expires, tx.now)
        grant = Grant(
            tokens.new_id("grant"),
            caller,
            action,
            ceilings,
            tx.now,
            expires_at,
            None,
            thresholds,
            allowances,
        )
        before = await authority.unlifted_grants(tx, [caller])
        await authority.lift_grants(tx, [each.id for each in grants.lifted(before, tx.now, grant)])
        await authority.add_grant(tx, grant)
        await record(
            tx,
            Type.GRANT_ADDED,
            actor,
            caller=caller,
            grant_id=grant.id,
            action=action,
            expires_at=expires_at,
            max=ceilings or None,
            approve_over=thresholds or None,
            budgets=allowances or None,
        )
        (view,) = await _describe(tx, [grant])
    warnings = grant_warnings.on_adding(access.config, grant, before)
    return NewGrant(**view, warnings=warnings)


async def revoke(access: Access, actor: Actor, grant_id: str, wait: bool = False) -> Revocation:
    async with access.changing_authority(actor) as tx:
        grant = await _known(tx, grant_id)
        if grant.revoked_at is None:
            await authority.revoke_grant(tx, grant_id)
            await _lift(tx, [grant.caller])
            await record(tx, Type.GRANT_REVOKED, actor, caller=grant.caller, grant_id=grant_id)
        warnings = await grant_warnings.on_revoking(access.config, tx, grant)
    left = await barrier.admitted_earlier(access, search.Filter(caller=grant.caller), wait, grant)
    return Revocation(running=left.running, in_doubt=left.in_doubt, warnings=warnings)


async def lift_expired(database: Database) -> bool:
    """An expiry writes nothing, so this takes such grants off what each decision reads."""
    async with database.transaction() as tx:
        names = await authority.callers_with_grants_to_lift(tx, _CALLERS_AT_ONCE)
    if names:
        # Under the lock, or this and a revocation could each leave the other's grant to bind.
        async with database.transaction(Lock.SHARED) as tx:
            await _lift(tx, names)
    return len(names) == _CALLERS_AT_ONCE


async def _lift(tx: Transaction, names: Sequence[str]) -> None:
    found = grants.by_caller(await authority.unlifted_grants(tx, names))
    ids = [grant.id for own in found for grant in grants.lifted(own, tx.now)]
    await authority.lift_grants(tx, ids)


async def find(
    access: Access, identity: Identity | None, caller: str | None = None
) -> list[GrantView]:
    async with access.reading(identity, ANYONE) as (tx, role):
        if identity is not None and role not in AUDITORS:
            if caller not in (None, identity.caller):
                return []
            caller = identity.caller
        if caller is not None:
            await callers.known(tx, caller)
        found = await authority.find_grants(tx, caller=caller)
        views = await _describe(tx, found, identity.user_id if identity else None)
    return [GrantView(**view) for view in views]


async def page(
    access: Access,
    identity: Identity | None,
    caller: str | None,
    ended: bool,
    before: str | None,
    limit: int,
) -> tuple[list[GrantView], set[str]]:
    """Newest first, and which of their callers are revoked. `ended` takes in all that ended."""
    async with access.reading(identity, AUDITORS) as (tx, _):
        found = await _describe(
            tx, await authority.page_of_grants(tx, caller, ended, before, limit)
        )
        revoked = await authority.revoked_callers(tx, {view["caller"] for view in found})
    return [GrantView(**view) for view in found], revoked


async def show(access: Access, identity: Identity | None, grant_id: str) -> GrantView:
    async with access.reading(identity, AUDITORS) as (tx, _):
        (view,) = await _describe(tx, [await _known(tx, grant_id)])
    return GrantView(**view)


async def _known(tx: Transaction, grant_id: str) -> Grant:
    found = await authority.find_grants(tx, grant_id=grant_id) if grant_id.isprintable() else []
    if not found:
        raise Problem(Code.NOT_FOUND, f"There is no grant {shown(grant_id)}.")
    return found[0]


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.rpartition("=")
    if not equals:
        raise invalid(f"{shown(text)} lacks an '='. Write FIELD=N, such as body.amount=100.")
    return name, value


def _limits(pairs: Pairs) -> dict[str, Decimal]:
    found: dict[str, Decimal] = {}
    for name, amount in (grant_text.limit(*pair) for pair in pairs):
        if found.setdefault(name, amount) != amount:
            raise invalid(f"The field {name} has two different limits. Give one.")
    return found


async def _describe(
    tx: Transaction, found: Sequence[Grant], user_id: str | None = None
) -> list[dict[str, Any]]:
    used = await meters.read(
        tx, [grant.meter(budget, tx.now, user_id) for grant in found for budget in grant.budgets]
    )
    names = {each.caller for each in found if each.lifted_at is None and not each.live(tx.now)}
    binding = {
        grant.id
        for own in grants.by_caller(await authority.unlifted_grants(tx, names) if names else ())
        for grant in grants.still_binding(own, tx.now)
    }
    return [
        msgspec.structs.asdict(grant)
        | {
            "live": grant.live(tx.now),
            "still_binds": grant.id in binding,
            "budgets": [
                BudgetView(
                    **msgspec.structs.asdict(budget),
                    used=used.get(grant.meter(budget, tx.now, user_id), Decimal(0)),
                )
                for budget in grant.budgets
            ],
        }
        for grant in found
    ]
