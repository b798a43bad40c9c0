"""/v1/reconcile, /v1/signing-keys and /v1/webhooks"""

from typing import Annotated

from fastapi import Query, Request
from pydantic import BaseModel, Field

from gateway.engine import audit, log_keys, webhooks
from gateway.engine.log_keys import KeyView
from gateway.engine.webhooks import WebhookView
from gateway.model.receipt_filter import period
from gateway.receipts.reconcile import Reconciliation
from gateway.receipts.stream import START
from gateway.store.census import Scope
from gateway.web.api.routing import NO_REASON, Reasoned, TheOffice, Who, make_router, read_body

router = make_router("receipts")

# Some 20,000 rows. They are judged beside the request path; the command takes larger records.
_MAX_RECORD_BYTES = 2 * 1024 * 1024
_MAX_UNMENTIONED = 10_000
_RECORD = {
    "required": True,
    "content": {
        media_type: {"schema": {"type": "string"}}
        for media_type in ("text/csv", "application/x-ndjson")
    },
}


class Keys(BaseModel):
    keys: list[KeyView]


class Webhooks(BaseModel):
    webhooks: list[WebhookView]


class Move(Reasoned):
    after: int = Field(ge=START, description="Delivery goes on with the receipt after this index.")


@router.post("/reconcile", openapi_extra={"requestBody": _RECORD})
async def reconcile(
    request: Request,
    office: TheOffice,
    who: Who,
    caller: Annotated[str | None, Query(description="For rows that name none.")] = None,
    tool: Annotated[list[str] | None, Query(description="The record covers only these.")] = None,
    since: str | None = None,
    until: str | None = None,
) -> Reconciliation:
    """Compare a record (CSV, JSON lines or a JSON array: tool, key, state) with what happened."""
    scope = Scope(caller or None, tool or (), *period(since or None, until or None))
    record = await read_body(request, _MAX_RECORD_BYTES)
    return await audit.compare(office, who, record, scope, _MAX_UNMENTIONED)


@router.get("/signing-keys")
async def list_keys(office: TheOffice, who: Who) -> Keys:
    return Keys(keys=await log_keys.find(office, who))


@router.post("/signing-keys/{key_id}/retire", status_code=204)
async def retire_key(office: TheOffice, who: Who, key_id: str, body: Reasoned = NO_REASON) -> None:
    await log_keys.retire(office, body.by(who), key_id)


@router.get("/webhooks")
async def list_webhooks(office: TheOffice, who: Who) -> Webhooks:
    return Webhooks(webhooks=await webhooks.find(office, who))


@router.post("/webhooks/{name}/move", status_code=204)
async def move_webhook(office: TheOffice, who: Who, name: str, body: Move) -> None:
    await webhooks.move(office, body.by(who), name, body.after)
