"""A bytea[] parameter in PostgreSQL's binary form, so that bodies travel without escaping."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import psycopg
from psycopg.adapt import Dumper
from psycopg.pq import Format

_BYTEA = psycopg.postgres.types["bytea"]
_NULL = struct.pack("!i", -1)


@dataclass(frozen=True, slots=True)
class ByteArray:
    """A plain list would be sent as text, and its type guessed anew from each batch's items."""

    items: Sequence[bytes | None]


class _Dumper(Dumper):
    format = Format.BINARY
    oid = _BYTEA.array_oid

    def dump(self, obj: ByteArray) -> bytes:
        # Dimensions, whether nulls may occur, the items' type, their count, the first index.
        parts = [struct.pack("!5i", 1, 1, _BYTEA.oid, len(obj.items), 1)]
        for item in obj.items:
            parts += [_NULL] if item is None else [struct.pack("!i", len(item)), item]
        return b"".join(parts)


psycopg.adapters.register_dumper(ByteArray, _Dumper)
