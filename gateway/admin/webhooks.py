"""Where each webhook stands, moving it, and sending what it skipped again."""

from pydantic import BaseModel, Field

from gateway.admin.views import Time
from gateway.authority.access import AUDITORS, OPERATORS, Access
from gateway.model import receipts
from gateway.model.call import Identity
from gateway.model.changes.actions import Actor
from gateway.model.problems import Code, Problem, invalid, shown
from gateway.model.receipts import Type
from gateway.receipts.stream import START
from gateway.receipts.webhooks import selection
from gateway.store import effects, log_head, webhooks
from gateway.store.postgres.database import Transaction

_LISTED_SKIPS = 100


class SkipView(BaseModel):
    index: int = Field(description="Of the receipt.")
    error: str
    resend: bool = Field(description="Whether it is about to be tried again.")


class WebhookView(BaseModel):
    name: str
    types: list[Type] = Field(description="Empty for all.")
    after: int | None = Field(description="The last index dealt with. Null until it is served.")
    behind: int = Field(description="Receipts past the cursor, whatever their type.")
    failures: int = Field(description="Of the receipt that is next.")
    last_error: str | None
    retry_at: Time | None
    skipped: int = Field(description="Receipts that the receiver refused, and has not had since.")
    latest_skipped: list[SkipView] = Field(description=f"Up to {_LISTED_SKIPS}, newest first.")


async def find(access: Access, identity: Identity | None) -> list[WebhookView]:
    async with access.reading(identity, AUDITORS) as (tx, _):
        size = await _signed_size(tx)
        cursors = {name: await webhooks.read(tx, name) for name in access.config.webhooks}
        skips = {name: await webhooks.skipped(tx, name, _LISTED_SKIPS) for name in cursors}
    return [
        WebhookView(
            name=name,
            types=list(selection.types(access.config.webhooks[name])),
            after=cursor.after if cursor else None,
            behind=size - 1 - cursor.after if cursor else 0,
            failures=cursor.failures if cursor else 0,
            last_error=cursor.last_error if cursor else None,
            retry_at=cursor.free_at if cursor and cursor.failures and not cursor.holder else None,
            skipped=skips[name][0],
            latest_skipped=[
                SkipView(index=each.receipt_index, error=each.error, resend=each.resend)
                for each in skips[name][1]
            ],
        )
        for name, cursor in cursors.items()
    ]


async def move(access: Access, actor: Actor, name: str, after: int) -> None:
    """Back, to deliver again; or forward, past a receipt that the receiver cannot take."""
    async with access.acting(actor, OPERATORS) as (tx, _):
        _require(access, name)
        size = await _signed_size(tx)
        if not START <= after < size:
            raise invalid(f"A cursor lies between {START} and the last index, {size - 1}.")
        await webhooks.move(tx, name, after)
        moved = receipts.receipt(
            Type.WEBHOOK_MOVED, tx.now, webhook=name, after=after, **actor.facts
        )
        await effects.write(tx, [], [moved])


async def resend(access: Access, actor: Actor, name: str, index: int | None) -> int:
    """Have a gateway try one skipped receipt again, or all of them. Returns how many."""
    async with access.acting(actor, OPERATORS) as (tx, _):
        _require(access, name)
        if index is not None and not START < index < await _signed_size(tx):
            raise Problem(Code.NOT_FOUND, f"There is no receipt {index}.")
        if count := await webhooks.ask_to_resend(tx, name, index):
            facts = {"webhook": name, "receipt": index, "receipts": count, **actor.facts}
            await effects.write(
                tx, [], [receipts.receipt(Type.WEBHOOK_RESEND, tx.now, None, None, **facts)]
            )
        elif index is not None:
            raise Problem(Code.NOT_FOUND, f"The webhook {name} has not skipped receipt {index}.")
    return count


def _require(access: Access, name: str) -> None:
    if name not in access.config.webhooks:
        known = ", ".join(access.config.webhooks) or "none"
        raise Problem(Code.NOT_FOUND, f"There is no webhook {shown(name)}. Configured: {known}.")


async def _signed_size(tx: Transaction) -> int:
    head = await log_head.read(tx)
    return head.signed_size if head else 0
