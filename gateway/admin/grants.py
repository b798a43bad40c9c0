"""Adding, revoking and listing grants."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import msgspec

from gateway.admin import barrier, callers, grant_warnings
from gateway.admin.authority_edit import Edit
from gateway.admin.views import BudgetView, GrantView, NewGrant, Revocation
from gateway.authority.access import ANYONE, AUDITORS, Access
from gateway.model import grant_text, grants
from gateway.model.call import Identity
from gateway.model.changes.actions import Actor
from gateway.model.grant_text import GrantTerms, Pairs
from gateway.model.grants import Grant
from gateway.model.problems import Code, Problem, shown
from gateway.store import authority, meters, search
from gateway.store.postgres.database import Database, Lock, Transaction

_CALLERS_AT_ONCE = 50  # a change of authority waits for them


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
    approvers: str | None = None,
    approvals: int = 1,
) -> NewGrant:
    grant_text.check_action(action)
    grant_text.check_approvals(approvals)
    if approvers is not None:
        grant_text.check_group(approvers)
    ceilings, thresholds = grant_text.limits(maxima), grant_text.limits(approve_over)
    allowances = grant_text.distinct_budgets(grant_text.budget(*pair) for pair in budgets)
    async with access.changing_authority(actor) as tx:
        await callers.active(tx, caller)
        ends = None if expires is None else grant_text.expiry(expires, tx.now)
        terms = GrantTerms(action, ceilings, thresholds, allowances, approvers, approvals, ends)
        before = await authority.unlifted_grants(tx, [caller])
        edit = Edit(tx, actor, before)
        grant = edit.add_grant(caller, terms)
        await edit.save()
        (view,) = await _describe(tx, [grant])
        people = await authority.approvers(tx) if grant_warnings.names_approvers(grant) else []
    warnings = [
        *grant_warnings.beside_others(grant, before),
        *grant_warnings.by_itself(access.config, grant),
        *grant_warnings.too_few_approvers([grant], people),
    ]
    return NewGrant(**view, warnings=warnings)


async def revoke(access: Access, actor: Actor, grant_id: str, wait: bool = False) -> Revocation:
    async with access.changing_authority(actor) as tx:
        grant = await known(tx, grant_id)
        if grant.revoked_at is None:
            edit = Edit(tx, actor, await authority.unlifted_grants(tx, [grant.caller]))
            edit.revoke_grant(grant)
            await edit.save()
        remaining = await authority.unlifted_grants(tx, [grant.caller])
        has_policy = await grant_warnings.has_policy(access.config, tx)
    warnings = grant_warnings.on_revoking(grant, remaining, has_policy, tx.now)
    left = await barrier.admitted_earlier(access, search.Filter(caller=grant.caller), wait, grant)
    return Revocation(running=left.running, in_doubt=left.in_doubt, warnings=warnings)


async def lift_expired(database: Database) -> bool:
    """An expiry writes nothing, so this takes such grants off what each decision reads."""
    async with database.transaction() as tx:
        names = await authority.callers_with_grants_to_lift(tx, _CALLERS_AT_ONCE)
    if names:
        # Under the lock, or this and a revocation could each leave the other's grant to bind.
        async with database.transaction(Lock.SHARED) as tx:
            found = grants.by_caller(await authority.unlifted_grants(tx, names))
            ids = [grant.id for own in found for grant in grants.lifted(own, tx.now)]
            await authority.lift_grants(tx, ids)
    return len(names) == _CALLERS_AT_ONCE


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
        (view,) = await _describe(tx, [await known(tx, grant_id)])
    return GrantView(**view)


async def known(tx: Transaction, grant_id: str) -> Grant:
    found = await authority.find_grants(tx, grant_id=grant_id) if grant_id.isprintable() else []
    if not found:
        raise Problem(Code.NOT_FOUND, f"There is no grant {shown(grant_id)}.")
    return found[0]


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
