"""/v1/reconcile"""

from typing import Annotated

from fastapi import Query, Request

from gateway.admin import receipts
from gateway.model.receipt_filter import period
from gateway.receipts.reconcile import Reconciliation
from gateway.store.reconcile import Scope
from gateway.web.api.routing import TheAccess, Who, make_router, read_body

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


@router.post("/reconcile", openapi_extra={"requestBody": _RECORD})
async def reconcile(
    request: Request,
    access: TheAccess,
    who: Who,
    caller: Annotated[str | None, Query(description="For rows that name none.")] = None,
    tool: Annotated[list[str] | None, Query(description="The record covers only these.")] = None,
    since: str | None = None,
    until: str | None = None,
    user: Annotated[str | None, Query(description="The record covers only this user.")] = None,
) -> Reconciliation:
    """Compare a record (CSV, JSON lines or a JSON array: tool, key, state) with what happened."""
    scope = Scope(caller or None, tool or (), *period(since or None, until or None), user or None)
    record = await read_body(request, _MAX_RECORD_BYTES)
    return await receipts.compare(access, who, record, scope, _MAX_UNMENTIONED)
