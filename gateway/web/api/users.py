"""/v1/users. A name may hold any character, so it travels in the body."""

from pydantic import Field

from gateway.admin import users
from gateway.admin.users import RevokedUserView
from gateway.admin.views import Revocation
from gateway.web.api.authority import Withdraw
from gateway.web.api.routing import Reasoned, TheAccess, Who, make_router

router = make_router("authority")


class OfUser(Reasoned):
    user: str = Field(description="The `sub` of their tokens, or their id.")


class WithdrawUser(OfUser, Withdraw):
    pass


@router.get("/users")
async def list_users(access: TheAccess, who: Who) -> dict[str, list[RevokedUserView]]:
    """Those that are revoked."""
    return {"users": await users.revoked(access, who)}


@router.post("/users/revoke")
async def revoke_user(access: TheAccess, who: Who, body: WithdrawUser) -> Revocation:
    """Let no agent act for a user."""
    return await users.revoke(access, body.by(who), body.user, body.wait)


@router.post("/users/reinstate", status_code=204)
async def reinstate_user(access: TheAccess, who: Who, body: OfUser) -> None:
    await users.reinstate(access, body.by(who), body.user)
