"""Reading grants. A damaged one is read too, and marked, so that its limits are never skipped."""

from collections.abc import Iterator
from functools import lru_cache

from sqlalchemy import SelectBase, Text, literal_column, select

from gateway.model.budgets import CALLS
from gateway.model.grants import Grant
from gateway.model.request.fields import field
from gateway.store import salvage
from gateway.store.postgres.database import Transaction

_TIMES = ("created_at", "expires_at", "revoked_at", "lifted_at")


def _senseless(grant: Grant) -> Iterator[str]:
    yield from (name for name in _TIMES if not salvage.is_usable(getattr(grant, name)))
    if grant.approvals < 1:
        yield "approvals"
    if grant.approvers == "":
        yield "approvers"
    budgets = [(each.field, each.limit) for each in grant.budgets]
    limits = {"max": grant.max.items(), "approve_over": grant.approve_over.items()}
    for column, pairs in (*limits.items(), ("budgets", budgets)):
        if not all(amount.is_finite() and _is_field(name) for name, amount in pairs):
            yield column


@lru_cache(maxsize=1024)
def _is_field(name: str) -> bool:
    try:
        return name == CALLS or field(name) is not None
    except ValueError:
        return False


_STAND_INS = {
    "max": {},
    "approve_over": {},
    **dict.fromkeys(("created_at", "revoked_at", "lifted_at"), salvage.UNKNOWN_TIME),
}

decode = salvage.Reader(Grant, _STAND_INS, _senseless).read


async def selected(tx: Transaction, query: SelectBase) -> list[Grant]:
    as_json = select(literal_column("coalesce(json_agg(g), '[]')::text", Text).label("rows"))
    (found,) = await tx.run(as_json.select_from(query.subquery("g")))
    return decode(found["rows"])
