"""Reading rows that a person or a fault has damaged. The good rows beside them are still read."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.telemetry.repeats import is_news

log = logging.getLogger(__name__)

Row = TypeVar("Row", bound=Struct)

UNKNOWN_TIME = datetime.fromtimestamp(0, UTC)
_LAST_YEAR = 9000  # leaves room to add any period
_MAX_NESTING = 50
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"|[][{}]')
_columns = msgspec.json.Decoder(list[dict[str, Raw]]).decode


class Reader(Generic[Row]):
    """For a struct with an `id`, and with `unreadable`, which is to name its bad columns.

    Each of those takes its stand-in, or else its default. `senseless` names columns whose values
    have the right type and still cannot be used.
    """

    def __init__(
        self,
        kind: type[Row],
        stand_ins: Mapping[str, Any],
        senseless: Callable[[Row], Iterable[str]],
    ) -> None:
        self._kind, self._senseless = kind, senseless
        self._decode = msgspec.json.Decoder(list[kind]).decode  # type: ignore[valid-type]
        fields = msgspec.structs.fields(kind)
        self._types = {field.name: field.type for field in fields}
        self._stand_ins = {field.name: field.default for field in fields} | dict(stand_ins)

    def read(self, rows: str) -> list[Row]:
        """From a JSON array of objects."""
        try:
            return [self._checked(row, []) for row in self._decode(rows)]
        except (msgspec.ValidationError, RecursionError):
            return [self._by_column(row) for row in _columns(shallow(rows))]

    def _by_column(self, row: dict[str, Raw]) -> Row:
        values, bad = {}, []
        for name in row.keys() & self._types.keys():
            try:
                values[name] = msgspec.json.decode(row[name], type=self._types[name])
            except msgspec.ValidationError:
                values[name] = self._stand_ins[name]
                bad.append(name)
        return self._checked(self._kind(**values), bad)

    def _checked(self, row: Row, bad: list[str]) -> Row:
        if not (names := tuple(sorted({*bad, *self._senseless(row)}))):
            return row
        row = replace(row, **{name: self._stand_ins[name] for name in names}, unreadable=names)
        report(self._kind.__name__.lower(), row.id, ", ".join(names))  # type: ignore[attr-defined]
        return row


def report(kind: str, name: object, what: str) -> None:
    """It names the place and never the value, which may be private."""
    if is_news("unreadable", kind, name):
        log.error("%s %s is damaged in the database: its %s cannot be read", kind, name, what)


def is_usable(time: datetime | None) -> bool:
    return time is None or UNKNOWN_TIME.year <= time.year <= _LAST_YEAR


def shallow(document: str) -> str:
    """The JSON, with null for what nests deeper than a parser can be trusted to go."""
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(document):
        if token[0] in "[{":
            depth += 1
            if depth == _MAX_NESTING:
                kept.append(document[start : token.start()] + "null")
        elif token[0] in "]}":
            if depth == _MAX_NESTING:
                start = token.end()
            depth -= 1
    return "".join(kept) + document[start:]
