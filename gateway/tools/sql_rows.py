"""A SQL tool's rows as JSON, written one by one and within the tool's limits."""

import re

import msgspec
import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Loader, Transformer
from psycopg.pq.abc import PGresult
from psycopg.types.string import TextLoader

from gateway.store.postgres.connection import column_names, load

# The settings that decide how PostgreSQL writes values, and reads them. Under YMD it refuses a date
# such as 01/02/2030, which means different days to different callers.
FORMATS = {
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "iso_8601",
    "TimeZone": "UTC",
    "bytea_output": "hex",
    "xmlbinary": "base64",
    "extra_float_digits": "1",
}

# Two bytes of an array become an object of 80 while its row is converted.
_MAX_ELEMENTS = 500_000
_ARRAYS = frozenset(each.array_oid for each in psycopg.postgres.types)

_encode = msgspec.json.Encoder(enc_hook=str).encode


class OverLimit(Exception):
    """Its text says what the statement returned."""


class Unanswerable(Exception):
    """The fault is the statement's own, whatever the request."""


class Rows:
    def __init__(self, max_rows: int, max_bytes: int) -> None:
        self._max_rows, self._max_bytes = max_rows, max_bytes
        self._values = Transformer(_ADAPTERS)
        self._body = bytearray(b'{"rows":[')
        self._count = 0
        self.touched: int | None = None  # how many rows PostgreSQL says that it changed or gave
        self._names: list[str] = []
        self._arrays: list[int] = []

    def add(self, result: PGresult) -> None:
        """A result of one row, or of none."""
        self.touched = result.command_tuples
        try:
            if self._count == 0:
                self._describe(result)
            if result.ntuples and result.nfields:
                self._append(result)
        except UnicodeError:
            raise Unanswerable("it changed client_encoding") from None

    def finish(self) -> bytes:
        self._body += b"]}"
        return bytes(self._body)

    def close(self) -> None:
        """A traceback may keep this object for long."""
        self._body.clear()

    def too_long(self) -> OverLimit:
        return OverLimit(f"more than {self._max_bytes:,} bytes, the tool's max_result_bytes")

    def _describe(self, result: PGresult) -> None:
        self._names = column_names(result)
        if len(set(self._names)) < len(self._names):
            raise Unanswerable("two of its columns have one name. Use AS")
        self._arrays = [n for n in range(result.nfields) if result.ftype(n) in _ARRAYS]

    def _append(self, result: PGresult) -> None:
        self._count += 1
        if self._count > self._max_rows:
            raise OverLimit(f"more than {self._max_rows:,} rows, the tool's max_rows")
        commas = sum((result.get_value(0, n) or b"").count(b",") for n in self._arrays)
        if commas >= _MAX_ELEMENTS:
            raise OverLimit(f"a row with more than {_MAX_ELEMENTS:,} array elements")
        [row] = load(result, self._values)
        text = _encode(dict(zip(self._names, row, strict=True)))
        comma = b"," if self._count > 1 else b""
        if len(self._body) + len(comma) + len(text) + len(b"]}") > self._max_bytes:
            raise self.too_long()
        self._body += comma
        self._body += text


class _Verbatim(Loader):
    """Numbers and JSON go into the answer as PostgreSQL wrote them, with no digit lost."""

    def load(self, data: Buffer) -> object:
        text = bytes(data)
        return text.decode() if text in (b"NaN", b"Infinity", b"-Infinity") else msgspec.Raw(text)


class _Time(Loader):
    """ISO 8601, from PostgreSQL's text: Python's types have no infinity and no months."""

    def load(self, data: Buffer) -> str:
        text = re.sub(r"(?<=\d) (?=\d)", "T", bytes(data).decode())
        return re.sub(r"(:[\d.]+[+-]\d\d)$", r"\1:00", text)


def _adapters() -> AdaptersMap:
    adapters = AdaptersMap(psycopg.adapters)
    for exact in ("numeric", "float4", "float8", "json", "jsonb"):
        adapters.register_loader(exact, _Verbatim)
    for timely in ("date", "time", "timetz", "timestamp", "timestamptz", "interval"):
        adapters.register_loader(timely, _Time)
    for kind in ("int4", "int8", "num", "date", "ts", "tstz"):
        adapters.register_loader(f"{kind}range", TextLoader)
        adapters.register_loader(f"{kind}multirange", TextLoader)
    return adapters


_ADAPTERS = _adapters()
