"""Finding effects and their receipts, for people and for look-ups."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC
from typing import Any

import msgspec
from sqlalchemy import ARRAY, Select, Text, Uuid, any_, cast, exists, func, literal_column, select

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
    run: str | None = None  # the id of a run's effect, for its steps


async def find_effects(
    tx: Transaction, where: Filter, limit: int, key_digests: Sequence[bytes] | None = None
) -> list[Effect]:
    """Newest first."""
    query = select(effects).order_by(effects.c.id.desc()).limit(limit)
    for name in ("caller", "tool", "state", "subject", "conflict", "run"):
        if (value := getattr(where, name)) is not None:
            query = query.where(effects.c[name] == value)
    if where.before is not None:
        query = query.where(effects.c.id < where.before)
    if key_digests is not None:
        digests = func.coalesce(ByteArray(key_digests))
        query = query.where(
            (effects.c.key_digest == any_(digests)) | (effects.c.alias == any_(digests))
        )
    return await _effects(tx, query)


async def unsettled(tx: Transaction, where: Filter, grant_id: str | None = None) -> list[Effect]:
    """Effects that may yet land, or may have: those that a revocation cannot stop."""
    found = []
    for state in (State.RUNNING, State.IN_DOUBT):
        # A literal, so that the partial indexes apply.
        query = select(effects).where(effects.c.state == literal_column(f"'{state}'"))
        for name in ("caller", "tool"):
            if (value := getattr(where, name)) is not None:
                query = query.where(effects.c[name] == value)
        if grant_id is not None:
            # A re-send may run under another grant than the attempt that is in doubt.
            earlier = exists().where(
                receipts.c.effect_id == effects.c.id,
                receipts.c.facts.op("->>")(literal_column("'grant_id'")) == grant_id,
            )
            query = query.where((effects.c.grant_id == grant_id) | (effects.c.doubt & earlier))
        found += await _effects(tx, query)
    return list({effect.id: effect for effect in found}.values())


async def by_ids(tx: Transaction, effect_ids: Sequence[str]) -> list[Effect]:
    ids = cast(func.string_to_array(" ".join(effect_ids), " "), ARRAY(Uuid))
    return await _effects(tx, select(effects).where(effects.c.id == any_(ids)))


async def _effects(tx: Transaction, query: Select[Any]) -> list[Effect]:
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
    facts: dict[str, Any] = row.pop("facts")
    del row["id"]
    row["time"] = row["time"].astimezone(UTC)
    return {name: value for name, value in row.items() if value is not None} | facts
