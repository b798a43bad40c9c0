"""Callers and grants, a page at a time."""

import msgspec
from sqlalchemy import func, or_, select, text, tuple_

from gateway.model.grants import Caller, Grant
from gateway.store import grant_rows
from gateway.store.database import Transaction
from gateway.store.schema import callers, grants


async def of_callers(tx: Transaction, part: str, after: str, limit: int) -> list[Caller]:
    """Those whose name holds `part`, by name."""
    query = select(callers).where(
        func.strpos(func.lower(callers.c.name), part.lower()) > 0, callers.c.name > after
    )
    return msgspec.convert(await tx.run(query.order_by(callers.c.name).limit(limit)), list[Caller])


async def revoked(tx: Transaction, names: set[str]) -> set[str]:
    ended = select(callers.c.name).where(callers.c.revoked_at.is_not(None))
    return {row["name"] for row in await tx.run(ended.where(callers.c.name.in_(names)))}


async def of_grants(
    tx: Transaction, caller: str | None, ended: bool, before: str | None, limit: int
) -> list[Grant]:
    """Newest first. `ended` takes in the revoked and expired ones that bind nothing."""
    query = select(grants).order_by(grants.c.created_at.desc(), grants.c.id.desc()).limit(limit)
    if caller is not None:
        query = query.where(grants.c.caller == caller)
    if not ended:
        lasts = grants.c.expires_at.is_(None) | (grants.c.expires_at > tx.now)
        limited = text("(max, approve_over, budgets) <> ('{}', '{}', '[]')")
        query = query.where(
            grants.c.lifted_at.is_(None), or_(grants.c.revoked_at.is_(None) & lasts, limited)
        )
    if before is not None:
        seen = grants.alias()
        cursor = select(seen.c.created_at, seen.c.id).where(seen.c.id == before)
        query = query.where(tuple_(grants.c.created_at, grants.c.id) < cursor.scalar_subquery())
    return await grant_rows.selected(tx, query)
