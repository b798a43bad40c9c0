"""On which line each key of a TOML document stands, which `tomllib` does not say."""

import re
import tomllib
from bisect import bisect
from functools import lru_cache

Place = tuple[str | int, ...]  # the keys and indexes that lead to a value

_STRING = r""""(?:[^"\\]|\\.)*+"|'[^']*+'"""
_LONG_STRING = r'"""(?:[^"\\]|\\.|"(?!""))*+"{3,5}' + r"|'''.*?'{3,5}"
_PART = re.compile(rf"[\w-]+|{_STRING}")
_KEY = rf"(?:[\w \t.-]|{_STRING})++"
_HEADER = re.compile(rf"(\[\[?)({_KEY})\]\]?")
_ASSIGNMENT = re.compile(rf"({_KEY})=")
_SCALAR = re.compile(rf"{_LONG_STRING}|{_STRING}|[^,\]}}#\n]+", re.DOTALL)
_GAP = re.compile(r"(?:[ \t\r\n,]+|#.*)*+")


class Lines:
    """For a document that `tomllib` has accepted."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._starts: dict[Place, int] = {}
        self._breaks = [found.start() for found in re.finditer("\n", text)]
        self._last_index: dict[Place, int] = {}  # of each array of tables
        table: Place = ()
        while self._next():
            if header := _HEADER.match(text, self._at):
                table = self._table(_parts(header[2]), is_array=header[1] == "[[")
                self._at = header.end()
            else:
                self._assignment(table)

    def of(self, *place: str | int) -> int:
        """For a key that is missing, the line of the table that lacks it."""
        while place and place not in self._starts:
            place = place[:-1]
        return bisect(self._breaks, self._starts.get(place, -1)) + 1

    def _next(self) -> str:
        self._take(_GAP)
        return self._text[self._at : self._at + 1]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        found = pattern.match(self._text, self._at)
        assert found is not None
        self._at = found.end()
        return found

    def _enter(self, place: Place, step: str | int) -> Place:
        self._starts.setdefault(place := (*place, step), self._at)
        return place

    def _table(self, parts: tuple[str, ...], is_array: bool) -> Place:
        place: Place = ()
        for count, part in enumerate(parts, 1):
            place = self._enter(place, part)
            if is_array and count == len(parts):
                self._last_index[place] = self._last_index.get(place, -1) + 1
            if place in self._last_index:
                place = self._enter(place, self._last_index[place])
        return place

    def _assignment(self, place: Place) -> None:
        for part in _parts(self._take(_ASSIGNMENT)[1]):
            place = self._enter(place, part)
        self._value(place)

    def _value(self, place: Place) -> None:
        if (opening := self._next()) not in "[{":
            self._take(_SCALAR)
            return
        self._at, index = self._at + 1, 0
        while self._next() not in "]}":
            if opening == "{":
                self._assignment(place)
            else:
                self._value(self._enter(place, index))
                index += 1
        self._at += 1


@lru_cache(maxsize=64)
def _parts(key: str) -> tuple[str, ...]:
    return tuple(
        tomllib.loads(f"key = {part}")["key"] if part[0] in "\"'" else part
        for part in _PART.findall(key)
    )
