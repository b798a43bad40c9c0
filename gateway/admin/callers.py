"""Callers and their tokens."""

from collections.abc import Iterable

import msgspec

from gateway.admin import barrier, grant_warnings
from gateway.admin.authority_edit import Edit
from gateway.admin.views import CallerView, NewToken, Revocation, SubjectView
from gateway.authority.access import AUDITORS, Access
from gateway.model import grant_text
from gateway.model.call import Identity, Role
from gateway.model.changes.actions import Actor
from gateway.model.grant_text import check_caller_name, is_caller_name
from gateway.model.grants import Caller
from gateway.model.problems import Code, Problem, shown
from gateway.store import authority, search, subject_links
from gateway.store.postgres.database import Transaction


class Regrouped(CallerView):
    warnings: list[str]


async def add(
    access: Access, actor: Actor, name: str, role: Role = Role.AGENT, groups: Iterable[str] = ()
) -> NewToken:
    async with access.changing_authority(actor) as tx:
        await check_unused(tx, name)
        edit = Edit(tx, actor)
        token = edit.add_caller(name, role, grant_text.groups(role, groups))
        await edit.save()
    return NewToken(caller=name, token=token)


async def rotate(access: Access, actor: Actor, name: str) -> NewToken:
    async with access.changing_authority(actor) as tx:
        await active(tx, name)
        edit = Edit(tx, actor)
        token = edit.rotate(name, await authority.revoke_tokens(tx, name))
        await edit.save()
    return NewToken(caller=name, token=token)


async def set_groups(access: Access, actor: Actor, name: str, groups: Iterable[str]) -> Regrouped:
    async with access.changing_authority(actor) as tx:
        caller, edit = await active(tx, name), Edit(tx, actor)
        if (wanted := grant_text.groups(caller.role, groups)) != caller.groups:
            edit.set_groups(caller, wanted)
            await edit.save()
        warnings = await grant_warnings.on_leaving(tx, caller)
        (view,) = await _described(tx, [await known(tx, name)])
    return Regrouped(**dict(view), warnings=warnings)


async def revoke(access: Access, actor: Actor, name: str, wait: bool = False) -> Revocation:
    async with access.changing_authority(actor) as tx:
        caller, edit = await known(tx, name), Edit(tx, actor)
        if caller.revoked_at is None:
            edit.revoke_caller(name)
            await edit.save()
        warnings = await grant_warnings.on_leaving(tx, caller)
    left = await barrier.admitted_earlier(access, search.Filter(caller=name), wait)
    return Revocation(**dict(left), warnings=warnings)


async def find(access: Access, identity: Identity | None) -> list[CallerView]:
    async with access.reading(identity, AUDITORS) as (tx, _):
        return await _described(tx, await authority.find_callers(tx))


async def page(
    access: Access, identity: Identity | None, part: str, after: str, limit: int
) -> list[CallerView]:
    """Those whose name holds `part`, by name."""
    async with access.reading(identity, AUDITORS) as (tx, _):
        return await _described(tx, await authority.page_of_callers(tx, part, after, limit))


async def _described(tx: Transaction, found: list[Caller]) -> list[CallerView]:
    views = {caller.name: CallerView(**msgspec.structs.asdict(caller)) for caller in found}
    for link in await subject_links.live(tx):
        if link.caller in views:
            views[link.caller].subjects.append(
                SubjectView(issuer=link.issuer, subject=link.subject, credential_id=link.id)
            )
    return list(views.values())


async def check_unused(tx: Transaction, name: str) -> None:
    check_caller_name(name)
    for taken in await authority.find_callers(tx, name):
        fix = "a name is never reused" if taken.revoked_at else "rotate it for a new token"
        state = "was revoked" if taken.revoked_at else "exists"
        raise Problem(Code.CONFLICT, f"The caller {name} {state}; {fix}.")


async def known(tx: Transaction, name: str) -> Caller:
    found = await authority.find_callers(tx, name) if is_caller_name(name) else []
    if not found:
        raise Problem(Code.NOT_FOUND, f"There is no caller {shown(name)}.")
    return found[0]


async def active(tx: Transaction, name: str) -> Caller:
    caller = await known(tx, name)
    if caller.revoked_at is not None:
        raise Problem(Code.CONFLICT, f"The caller {name} is revoked.")
    return caller
