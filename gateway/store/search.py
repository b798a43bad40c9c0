"""Finding effects and their receipts, for people and for look-ups."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC
from typing import Any

import msgspec
from sqlalchemy import Text, any_, cast, func, select

from gateway.model.effect import Effect
from gateway.model.states import State
from gateway.store.byte_array import ByteArray
from gateway.store.database import Transaction
from gateway.store.schema import effects, receipts


@dataclass(frozen=True, slots=True)
class Filter:
    caller: str | None = None
    tool: str | None = None
    state: State | None = None
    subject: str | None = None
    conflict: bool | None = None
    before: str | None = None  # a cursor: the id of the last effect seen


async def find_effects(
    tx: Transaction, where: Filter, limit: int, key_digests: Sequence[bytes] | None = None
) -> list[Effect]:
    """Newest first."""
    query = select(effects).order_by(effects.c.id.desc()).limit(limit)
    for name in ("caller", "tool", "state", "subject", "conflict"):
        if (value := getattr(where, name)) is not None:
            query = query.where(effects.c[name] == value)
    if where.before is not None:
        query = query.where(effects.c.id < where.before)
    if key_digests is not None:
        digests = func.coalesce(ByteArray(key_digests))
        query = query.where(effects.c.key_digest == any_(digests))
    rows = msgspec.to_builtins(await tx.run(query), builtin_types=[bytes])
    return msgspec.convert(rows, list[Effect])


async def receipts_of(tx: Transaction, effect_id: str, limit: int) -> list[dict[str, Any]]:
    """An effect's receipts, oldest first. Past `limit`, refusals are left out before changes."""
    columns = [column for column in receipts.c if column.name != "effect_id"]
    rows = await tx.run(
        select(*columns, cast(receipts.c.effect_id, Text))
        .where(receipts.c.effect_id == effect_id)
        .order_by(receipts.c.revision.is_(None), receipts.c.id.desc())
        .limit(limit)
    )
    return [_flat(row) for row in sorted(rows, key=lambda row: int(row["id"]))]


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    facts = row.pop("facts")
    del row["id"]
    row["time"] = row["time"].astimezone(UTC)
    return {name: value for name, value in row.items() if value is not None} | facts
