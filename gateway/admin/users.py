"""Withdrawing a user's access, from every agent that acts for them."""

from pydantic import BaseModel, Field

from gateway.admin import barrier
from gateway.admin.views import Revocation, Time
from gateway.authority import users
from gateway.authority.access import AUDITORS, Access, record
from gateway.model.call import Identity
from gateway.model.changes.actions import Actor
from gateway.model.problems import Code, Problem, shown
from gateway.model.receipts import Type
from gateway.store import search
from gateway.store import users as store

_UNSEEN = (
    "No agent has caused an effect for this user. If one should have, check the name: it is the "
    "`sub` of their tokens, to the letter, and may not be their e-mail address."
)


class RevokedUserView(BaseModel):
    id: str = Field(description="As effects and receipts show it.")
    issuer: str | None
    name: str | None = Field(description="Null where the user was revoked by id.")
    revoked_at: Time


async def revoke(access: Access, actor: Actor, text: str, wait: bool = False) -> Revocation:
    async with access.changing_authority(actor) as tx:
        user = await users.named(tx, access.config, text)
        if await store.revoke(tx, store.RevokedUser(user.id, user.issuer, user.name, tx.now)):
            await record(tx, Type.USER_REVOKED, actor, user_id=user.id)
        warnings = [] if await store.has_effects(tx, user.id) else [_UNSEEN]
    left = await barrier.admitted_earlier(access, search.Filter(user=user.id), wait)
    return Revocation(running=left.running, in_doubt=left.in_doubt, warnings=warnings)


async def reinstate(access: Access, actor: Actor, text: str) -> None:
    async with access.changing_authority(actor) as tx:
        user = await users.named(tx, access.config, text)
        if not await store.reinstate(tx, user.id):
            raise Problem(Code.NOT_FOUND, f"The user {shown(text)} is not revoked.")
        await record(tx, Type.USER_REINSTATED, actor, user_id=user.id)


async def revoked(access: Access, identity: Identity | None) -> list[RevokedUserView]:
    async with access.reading(identity, AUDITORS) as (tx, _):
        found = await store.revoked(tx)
    return [RevokedUserView.model_validate(each, from_attributes=True) for each in found]
