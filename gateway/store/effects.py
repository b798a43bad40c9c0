"""Reading and writing effects. Every write is one guarded statement, shared by all changes.

A batch travels as one JSON parameter: the driver's per-column arrays cost more than the rest of
an admission together.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import msgspec
from sqlalchemy import Column, LargeBinary
from sqlalchemy.dialects.postgresql.base import PGDialect

from gateway.model import budgets, messages
from gateway.model.change import Change
from gateway.model.effect import FINGERPRINT_VERSION, Binding, Effect, Recovery, Terms
from gateway.model.receipts import Receipt
from gateway.model.states import State
from gateway.store import meters, salvage, shares
from gateway.store.postgres.connection import ByteArray
from gateway.store.postgres.database import Transaction
from gateway.store.postgres.errors import StatementRefused
from gateway.store.schema import tables

_encode = msgspec.json.Encoder().encode
_DEFAULTS = {field.name: field.default for field in msgspec.structs.fields(Effect)}
_TIMES = ("created_at", "updated_at", "deadline", "first_sent_at", "due_at", "ended_at")
_COUNTS = ("revision", "attempt", "first_attempt", "tries", "heard", "permit", "generation")
_MAX_COUNT = 2**31 - 1
_MAX_SECONDS = 10**10
_ANY_SIZE = 2**31 - 1


def _is_bytes(column: Column[Any]) -> bool:
    return isinstance(column.type, LargeBinary)


def _json_type(column: Column[Any]) -> str:
    return "text" if _is_bytes(column) else column.type.compile(PGDialect())  # type: ignore[no-untyped-call]


def _given(column: Column[Any]) -> str:
    """A column's value in a change. The JSON leaves defaults out, so there is less to parse."""
    if _is_bytes(column):
        return f"decode({column.name}, 'base64')"
    default = _DEFAULTS[column.name]
    if default is None or default is msgspec.NODEFAULT:
        return column.name
    return f"coalesce({column.name}, '{_encode(default).decode()}')"


def _each(plain: str, binary: str | None = None) -> str:
    """A phrase for each column of an effect. JSON carries bytes as base64."""
    return ", ".join(
        (binary if binary and _is_bytes(column) else plain).format(
            name=column.name, type=_json_type(column)
        )
        for column in tables.effects.columns
    )


# Of the row named `e`. It is not stored, since an undo can succeed in many ways, and be corrected.
UNDONE_BY = """CASE WHEN e.state = 'succeeded' THEN (
    SELECT u.id FROM effect_gateway.effects u
    WHERE u.terms ? 'undo' AND u.terms->'undo'->>'effect' = e.id::text AND (
        u.state = 'succeeded' AND coalesce(u.terms->'undo'->>'generation', '0') = e.generation::text
    ) IS TRUE LIMIT 1
) END"""

# The rows named `e`, as JSON that `decode` reads. PostgreSQL breaks base64 into lines.
AS_JSON = "coalesce(json_agg((SELECT one FROM (SELECT {}, {} AS undone_by) one)), '[]')".format(
    _each("e.{name}", "replace(encode(e.{name}, 'base64'), chr(10), '') AS {name}"), UNDONE_BY
)

_APPLY = f"""
WITH change AS (
    SELECT * FROM ROWS FROM (
        json_to_recordset($1::json) AS ({_each("{name} {type}")}),
        unnest($2::bytea[])
    ) AS change ({_each("{name}")}, message)
), written AS (
    -- An upsert has no plan to get wrong. Rows are locked in key order, so batches can't deadlock.
    INSERT INTO effect_gateway.effects AS e ({_each("{name}")})
    SELECT {", ".join(map(_given, tables.effects.columns))} FROM change ORDER BY change.key_digest
    ON CONFLICT (key_digest) DO UPDATE SET {_each("{name} = excluded.{name}")}
    WHERE e.id = excluded.id AND e.revision = excluded.revision - 1
    RETURNING id
), payload AS (
    INSERT INTO effect_gateway.payloads (effect_id, revision, message)
    SELECT id, revision, message FROM change
    WHERE message IS NOT NULL AND (id IN (SELECT id FROM written)) IS TRUE
), receipt AS (
    INSERT INTO effect_gateway.receipts
        (time, authority_version, version, revision, effect_id, type, caller, tool, facts)
    SELECT time, (SELECT authority_version FROM effect_gateway.gateway WHERE singleton),
           version, revision, effect_id, type, caller, tool, facts
    FROM json_to_recordset($3::json) AS (
        time timestamptz, version integer, revision integer, effect_id uuid,
        type text, caller text, tool text, facts jsonb
    )
    WHERE revision IS NULL OR effect_id IN (SELECT id FROM written)
)"""
_WRITTEN = "SELECT coalesce(string_agg(id::text, ' '), '') FROM written"
_WRITE = f"{_APPLY} {_WRITTEN}"
# Apart, since a SQL tool's login may run only the first.
_WRITE_AND_CHARGE = f"""{_APPLY}, charged AS (
    UPDATE effect_gateway.meters SET used = used + moved.amount FROM (
        SELECT meter, sum(amount) AS amount
        FROM json_to_recordset($4::json) AS (id uuid, meter text, amount numeric)
        WHERE id IN (SELECT id FROM written) GROUP BY meter
    ) moved WHERE name = meter AND name = ANY($5::text[])
) {_WRITTEN}"""

_BY_KEY = (
    f"SELECT {AS_JSON}::text FROM effect_gateway.effects e WHERE key_digest = ANY($1::bytea[])"
)

_BY_ID = f"SELECT {AS_JSON}::text FROM effect_gateway.effects e WHERE id = $1::uuid"

_REVISIONS = "SELECT id::text, revision FROM effect_gateway.effects WHERE id = ANY($1::uuid[])"

# No revision and no receipt: the state is unchanged. A locked row waits for the next time.
_POSTPONE = """
WITH late AS (
    SELECT id, late.deadline
    FROM json_to_recordset($1::json) AS late (id uuid, attempt integer, deadline timestamptz)
    JOIN effect_gateway.effects e USING (id, attempt)
    WHERE state = 'running' FOR NO KEY UPDATE OF e SKIP LOCKED
)
UPDATE effect_gateway.effects e SET deadline = late.deadline FROM late WHERE e.id = late.id
"""

_PAYLOADS = """
SELECT CASE WHEN octet_length(message) <= $2 THEN message END, octet_length(message)
FROM json_array_elements($1::json) WITH ORDINALITY AS wanted (place, position) LEFT JOIN LATERAL (
    SELECT message FROM effect_gateway.payloads
    WHERE effect_id = (place->>0)::uuid AND revision = (place->>1)::integer LIMIT 1
) found ON true ORDER BY position
"""

Place = tuple[str, int | None]  # of a payload: its effect, and the revision that stored it


def _senseless(effect: Effect) -> Iterator[str]:
    terms = effect.terms
    periods = (terms.timeout_seconds, terms.settle_seconds, terms.backoff_seconds)
    if (
        not all(0 <= seconds <= _MAX_SECONDS for seconds in periods)
        or (terms.recovery is Recovery.PROBE and terms.probe is None)
        or (terms.recovery is Recovery.RESEND and terms.dedup_window_seconds is None)
    ):
        yield "terms"
    yield from (name for name in _TIMES if not salvage.is_usable(getattr(effect, name)))
    yield from (name for name in _COUNTS if not 0 <= getattr(effect, name) < _MAX_COUNT)
    if not all(charge.amount.is_finite() for charge in effect.charges):
        yield "charges"
    if effect.review and min((need.count for need in effect.review.needs), default=0) < 1:
        yield "review"
    if effect.state is State.PENDING and effect.deadline is None:
        yield "deadline"
    if terms.recovery is not Recovery.NONE and (effect.doubt or effect.state is State.RUNNING):
        needed = {Recovery.RESEND: "first_sent_at"}.get(terms.recovery, "deadline")
        if getattr(effect, needed) is None:
            yield needed
        if effect.upstream_key is None and not effect.is_run:
            yield "upstream_key"


_STAND_INS = {
    "state": State.IN_DOUBT,
    "terms": Terms(Binding(FINGERPRINT_VERSION)),
    "caller": "",
    "tool": "",
    "created_at": salvage.UNKNOWN_TIME,
    "updated_at": salvage.UNKNOWN_TIME,
}

decode = salvage.Reader(Effect, _STAND_INS, _senseless).read


class Write:
    """Queues changes, each of which takes hold only if its effect is still as it was read."""

    def __init__(
        self, tx: Transaction, changes: Sequence[Change], receipts: Sequence[Receipt] = ()
    ) -> None:
        self._changes = changes
        self._first = {change.after.key_digest: change for change in reversed(changes)}
        unique = [change for change in changes if self._first[change.after.key_digest] is change]
        if not unique and not receipts:
            return
        parameters = (
            _encode([change.after for change in unique]).decode(),
            ByteArray([change.payload for change in unique]),
            _encode([*(change.receipt for change in unique), *receipts]).decode(),
        )
        moved = [
            {"id": change.after.id, "meter": meter, "amount": amount}
            for change in unique
            if change.after.charges or (change.before and change.before.charges)
            for meter, amount in budgets.movement(change.before, change.after).items()
        ]
        if names := list({str(each["meter"]) for each in moved}):
            meters.queue_lock(tx, names)
            charges = _encode(moved).decode()
            self._statement = tx.queue(_WRITE_AND_CHARGE, *parameters, charges, names)
        else:
            self._statement = tx.queue(_WRITE, *parameters)
        tx.connection.carried(sum([len(change.payload or b"") for change in unique]))
        tx.has_written = True  # also by a change that does not take hold, since that locks its row

    @property
    def took_hold(self) -> list[bool]:
        """For each change, once the statement has run."""
        ids = set(self._statement.rows[0][0].split()) if self._changes else set()
        return [
            change.after.id in ids and self._first[change.after.key_digest] is change
            for change in self._changes
        ]


async def write(
    tx: Transaction, changes: Sequence[Change], receipts: Sequence[Receipt] = ()
) -> list[bool]:
    """Apply each change whose effect is still as it was read; say which were. Add `receipts`."""
    written = await write_with_commit(tx, changes, receipts)
    await tx.flush()
    return written.took_hold


async def write_with_commit(
    tx: Transaction, changes: Sequence[Change], receipts: Sequence[Receipt] = ()
) -> Write:
    """As `write`, in the commit's round trip. Read the result after the transaction."""
    is_routine = all(change.is_routine for change in changes)
    if not is_routine:
        await tx.flush()  # if a lazy BEGIN failed, the write could commit without its counts
    written = Write(tx, changes, receipts)
    if not is_routine:
        await tx.flush()
        shares.follow(tx, list(compress(changes, written.took_hold)))
    return written


async def current(tx: Transaction, lost: Sequence[Change]) -> list[Effect]:
    """The rows that kept these changes from taking hold."""
    rows = await by_key(tx, [change.after.key_digest for change in lost])
    for change in lost:
        # A trigger can skip a write with no error. To try again at once would never end.
        if rows.get(change.after.key_digest, change.before) == change.before:
            raise StatementRefused("The database ignored a write to the effect's row.")
    return [rows[change.after.key_digest] for change in lost]


async def postpone(tx: Transaction, running: Sequence[Effect]) -> None:
    """Store the deadlines of these attempts."""
    rows = [{"id": each.id, "attempt": each.attempt, "deadline": each.deadline} for each in running]
    await tx.rows(_POSTPONE, _encode(rows).decode())


async def by_key(tx: Transaction, key_digests: Sequence[bytes]) -> dict[bytes, Effect]:
    found = decode(await tx.value(_BY_KEY, ByteArray(key_digests)))
    return {effect.key_digest: effect for effect in found}


async def by_id(tx: Transaction, effect_id: str) -> Effect | None:
    return next(iter(decode(await tx.value(_BY_ID, effect_id))), None)


async def revisions(tx: Transaction, effect_ids: Sequence[str]) -> dict[str, int]:
    return dict(await tx.rows(_REVISIONS, "{" + ",".join(effect_ids) + "}"))


async def payloads(
    tx: Transaction, wanted: Sequence[Place], max_bytes: int = _ANY_SIZE
) -> list[bytes | None]:
    """None where there is none, it cannot be read, or it is over `max_bytes`."""
    found = await payloads_or_sizes(tx, wanted, max_bytes)
    return [each if isinstance(each, bytes) else None for each in found]


async def payloads_or_sizes(
    tx: Transaction, wanted: Sequence[Place], max_bytes: int
) -> list[bytes | int | None]:
    """As `payloads`, with its size in place of one that is over `max_bytes`."""
    rows = await tx.rows(_PAYLOADS, _encode(wanted).decode(), max_bytes, binary=True)
    found: list[bytes | int | None] = []
    for place, (message, size) in zip(wanted, rows, strict=True):
        tx.connection.carried(len(message or b""))
        found.append(size if message is None else _if_readable(place, message))
    return found


def payloads_after_commit(
    tx: Transaction, wanted: Sequence[Place], max_bytes: int
) -> Callable[[], dict[Place, bytes | None]]:
    """As `payloads`, in the commit's round trip. Call the result after the transaction."""
    if not wanted:
        return dict
    read = tx.queue_after_commit(_PAYLOADS, _encode(wanted).decode(), max_bytes, binary=True)
    return lambda: {
        place: message and _if_readable(place, message)
        for place, (message, _) in zip(wanted, read.rows, strict=False)  # it has none if it failed
    }


def _if_readable(place: Place, message: bytes) -> bytes | None:
    if messages.is_readable(message):
        return message
    salvage.report("effect", place[0], f"payload of revision {place[1]}")
    return None
