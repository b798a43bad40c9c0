"""Grants."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import msgspec

from gateway.authority import tokens
from gateway.config.settings import Config
from gateway.engine import barrier, callers
from gateway.engine.office import ANYONE, AUDITORS, Office, record
from gateway.engine.views import Barrier, BudgetView, GrantView, NewGrant
from gateway.model import grants
from gateway.model.call import Identity
from gateway.model.grants import Grant
from gateway.model.interventions import Act
from gateway.model.paths import METHODS
from gateway.model.problems import Code, Problem, invalid, shown
from gateway.model.receipts import Type
from gateway.store import authority, meters, rosters, search
from gateway.store.database import Transaction

Pairs = Iterable[tuple[str, str]]


async def add(
    office: Office,
    act: Act,
    caller: str,
    action: str,
    *,
    maxima: Pairs = (),
    approve_over: Pairs = (),
    budgets: Pairs = (),
    expires: str | None = None,
) -> NewGrant:
    grants.check_action(action)
    limits, thresholds = _limits(maxima), _limits(approve_over)
    allowances = tuple(grants.budget(*pair) for pair in budgets)
    if len({(each.field, each.window) for each in allowances}) < len(allowances):
        raise invalid("Two budgets have the same field and period. Give one.")
    async with office.changing_authority(act) as tx:
        await callers.active(tx, caller)
        expires_at = None if expires is None else grants.expiry(expires, tx.now)
        grant = Grant(
            tokens.new_id("grant"),
            caller,
            action,
            limits,
            tx.now,
            expires_at,
            None,
            thresholds,
            allowances,
        )
        others = [
            each for each in await authority.find_grants(tx, caller=caller) if each.live(tx.now)
        ]
        await authority.add_grant(tx, grant)
        await record(
            tx,
            Type.GRANT_ADDED,
            act,
            caller=caller,
            grant_id=grant.id,
            action=action,
            expires_at=expires_at,
            max=limits or None,
            approve_over=thresholds or None,
            budgets=allowances or None,
        )
        (view,) = await _describe(tx, [grant])
    return NewGrant(**view, warnings=_warnings(office.config, grant, others))


async def revoke(office: Office, act: Act, grant_id: str, wait: bool = False) -> Barrier:
    async with office.changing_authority(act) as tx:
        grant = await _known(tx, grant_id)
        if grant.revoked_at is None:
            await authority.revoke_grant(tx, grant_id)
            await record(tx, Type.GRANT_REVOKED, act, caller=grant.caller, grant_id=grant_id)
    return await barrier.behind(office, search.Filter(caller=grant.caller), wait, grant_id)


async def find(
    office: Office, identity: Identity | None, caller: str | None = None
) -> list[GrantView]:
    async with office.reading(identity, ANYONE) as (tx, role):
        if identity is not None and role not in AUDITORS:
            if caller not in (None, identity.caller):
                return []
            caller = identity.caller
        if caller is not None:
            await callers.known(tx, caller)
        found = await _describe(tx, await authority.find_grants(tx, caller=caller))
    return [GrantView(**view) for view in found]


async def page(
    office: Office,
    identity: Identity | None,
    caller: str | None,
    ended: bool,
    before: str | None,
    limit: int,
) -> tuple[list[GrantView], set[str]]:
    """Newest first, and which of their callers are revoked. `ended` takes in those that ended."""
    async with office.reading(identity, AUDITORS) as (tx, _):
        found = await _describe(tx, await rosters.of_grants(tx, caller, ended, before, limit))
        revoked = await rosters.revoked(tx, {view["caller"] for view in found})
    return [GrantView(**view) for view in found], revoked


async def show(office: Office, identity: Identity | None, grant_id: str) -> GrantView:
    async with office.reading(identity, AUDITORS) as (tx, _):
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
    limits: dict[str, Decimal] = {}
    for name, amount in (grants.limit(*pair) for pair in pairs):
        if limits.setdefault(name, amount) != amount:
            raise invalid(f"The field {name} has two different limits. Give one.")
    return limits


async def _describe(tx: Transaction, found: Sequence[Grant]) -> list[dict[str, Any]]:
    used = await meters.read(
        tx, [budget.meter(grant.id, tx.now) for grant in found for budget in grant.budgets]
    )
    return [
        msgspec.structs.asdict(grant)
        | {
            "live": grant.live(tx.now),
            "budgets": [
                BudgetView(
                    **msgspec.structs.asdict(budget),
                    used=used.get(budget.meter(grant.id, tx.now), Decimal(0)),
                )
                for budget in grant.budgets
            ],
        }
        for grant in found
    ]


def _warnings(config: Config, grant: Grant, others: Sequence[Grant]) -> list[str]:
    pairs = [pair for other in others for pair in ((grant, other), (other, grant))]
    warnings = [
        f"Grants add up: {broad.id} ({broad.action}) lets {grant.caller} pass the limits of "
        f"{narrow.id}. Revoke {broad.id} if those limits are meant to hold."
        for broad, narrow in pairs
        if broad.lifts_a_limit_of(narrow)
    ]
    # Only an MCP server knows its tools, so there any name may be one.
    methods, any_name = [method.lower() for method in METHODS], grant.action.split(".", 1)[-1:]
    actions = (
        f"{name}.{operation}"
        for name, tool in config.tools.items()
        for operation in (*tool.operations, *(any_name if tool.kind == "mcp" else methods))
    )
    if not any(map(grant.covers, actions)):
        warnings.append(f"{grant.action} matches no action of the configured tools.")
    return warnings
