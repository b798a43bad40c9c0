"""The durable cursors of webhooks, and what they skipped.

Each write of a cursor is guarded by the position that was read.
"""

from datetime import datetime, timedelta

import msgspec
from msgspec import Struct
from sqlalchemy import Update, delete, func, select, update
from sqlalchemy.dialects.postgresql import insert

from gateway.store.postgres.database import Transaction
from gateway.store.schema.tables import webhook_cursors as cursors
from gateway.store.schema.tables import webhook_skips as skips


class Cursor(Struct, frozen=True):
    name: str
    after: int
    holder: str | None
    free_at: datetime
    failures: int
    last_error: str | None
    resend: int | None  # the first skipped receipt that is to be tried again


class Skip(Struct, frozen=True):
    receipt_index: int
    error: str
    resend: bool


async def read(tx: Transaction, name: str) -> Cursor | None:
    resend = select(func.min(skips.c.receipt_index)).where(skips.c.webhook == name, skips.c.resend)
    named = select(cursors, resend.scalar_subquery().label("resend")).where(cursors.c.name == name)
    rows = await tx.run(named)
    return msgspec.convert(rows[0], Cursor) if rows else None


async def create(tx: Transaction, name: str, after: int) -> None:
    values = {"name": name, "after": after, "free_at": tx.now, "failures": 0}
    await tx.run(insert(cursors).values(values).on_conflict_do_nothing())


async def advance(
    tx: Transaction, name: str, after: int, to: int, holder: str, hold_seconds: float
) -> bool:
    """Move on and hold the cursor. False where it has moved, or another process holds it."""
    ours = (cursors.c.holder == holder) | (cursors.c.free_at <= tx.now)
    moved = update(cursors).where(cursors.c.name == name, cursors.c.after == after, ours)
    until = tx.now + timedelta(seconds=hold_seconds)
    moved = moved.values(after=to, holder=holder if hold_seconds else None, free_at=until)
    return await _applied(tx, moved.values(failures=0, last_error=None) if to > after else moved)


async def back_off(tx: Transaction, name: str, holder: str, seconds: float, error: str) -> None:
    until = tx.now + timedelta(seconds=seconds)
    await tx.run(
        _held(name, holder).values(
            holder=None, free_at=until, failures=cursors.c.failures + 1, last_error=error
        )
    )


async def end_back_off(tx: Transaction, name: str) -> None:
    await tx.run(update(cursors).filter_by(name=name, holder=None).values(free_at=tx.now))


async def let_go(tx: Transaction, name: str, holder: str, pause_seconds: float = 0) -> None:
    until = tx.now + timedelta(seconds=pause_seconds)
    await tx.run(_held(name, holder).values(holder=None, free_at=until))


async def move(tx: Transaction, name: str, after: int) -> None:
    """An operator's move. It ends a back-off, and lets a delivery that is under way finish."""
    await create(tx, name, after)
    named = update(cursors).where(cursors.c.name == name)
    await tx.run(named.values(after=after, failures=0, last_error=None))
    await _end_back_off(tx, name)
    # These are ahead of the cursor again.
    await tx.run(delete(skips).where(skips.c.webhook == name, skips.c.receipt_index > after))


async def skip(tx: Transaction, name: str, index: int, error: str) -> None:
    values = {"error": error, "resend": False}
    added = insert(skips).values(webhook=name, receipt_index=index, **values)
    await tx.run(added.on_conflict_do_update(index_elements=skips.primary_key, set_=values))


async def unskip(tx: Transaction, name: str, index: int) -> None:
    await tx.run(delete(skips).where(skips.c.webhook == name, skips.c.receipt_index == index))


async def skipped(tx: Transaction, name: str, limit: int) -> tuple[int, list[Skip]]:
    """How many there are, and the latest."""
    named = select(skips, func.count().over().label("count")).where(skips.c.webhook == name)
    rows = await tx.run(named.order_by(skips.c.receipt_index.desc()).limit(limit))
    return rows[0]["count"] if rows else 0, msgspec.convert(rows, list[Skip])


async def ask_to_resend(tx: Transaction, name: str, index: int | None) -> int:
    """One skipped receipt, or all of them. Returns how many."""
    await _end_back_off(tx, name)  # first, since a sender too locks the cursor before a skip
    chosen = update(skips).where(skips.c.webhook == name)
    if index is not None:
        chosen = chosen.where(skips.c.receipt_index == index)
    return len(await tx.run(chosen.values(resend=True).returning(skips.c.receipt_index)))


async def _end_back_off(tx: Transaction, name: str) -> None:
    idle = update(cursors).where(cursors.c.name == name, cursors.c.holder.is_(None))
    await tx.run(idle.values(free_at=tx.now))


def _held(name: str, holder: str) -> Update:
    return update(cursors).where(cursors.c.name == name, cursors.c.holder == holder)


async def _applied(tx: Transaction, statement: Update) -> bool:
    return bool(await tx.run(statement.returning(cursors.c.name)))
