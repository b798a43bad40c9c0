"""/v1/webhooks"""

from pydantic import BaseModel, Field

from gateway.admin import webhooks
from gateway.admin.webhooks import WebhookView
from gateway.receipts.stream import START
from gateway.web.api.routing import Reasoned, TheAccess, Who, make_router

router = make_router("receipts")


class Webhooks(BaseModel):
    webhooks: list[WebhookView]


class Move(Reasoned):
    after: int = Field(ge=START, description="Delivery goes on with the receipt after this index.")


class Resend(Reasoned):
    index: int | None = Field(None, ge=0, description="Of one skipped receipt. By default, all.")


class Resending(BaseModel):
    receipts: int = Field(description="How many will be tried again.")


@router.get("/webhooks")
async def list_webhooks(access: TheAccess, who: Who) -> Webhooks:
    return Webhooks(webhooks=await webhooks.find(access, who))


@router.post("/webhooks/{name}/move", status_code=204)
async def move_webhook(access: TheAccess, who: Who, name: str, body: Move) -> None:
    await webhooks.move(access, body.by(who), name, body.after)


@router.post("/webhooks/{name}/resend")
async def resend_skipped(access: TheAccess, who: Who, name: str, body: Resend) -> Resending:
    return Resending(receipts=await webhooks.resend(access, body.by(who), name, body.index))
