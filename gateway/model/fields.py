"""Fields: dotted selectors such as `body.amount`, `query.dry_run` and `path.order_id`."""

import re
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from gateway.model import exact_json
from gateway.model.content import BodyKind, Content

_SOURCES = ("body", "query", "path")
_SELECTOR = re.compile(r"[^.\[\]\s]+(\.[^.\[\]]+|\[[^\[\]]+\])*")
_STEP = re.compile(r"\[([^\[\]]+)\]|([^.\[\]]+)")
# No sign, exponent or leading zero: tools read those in different ways.
_DECIMAL_TEXT = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]{1,100})?")


@dataclass(frozen=True, slots=True)
class Field:
    source: str
    steps: tuple[str, ...]

    def value(self, content: Content) -> Any:
        """The selected value, or None where there is none."""
        return self.within(getattr(content, self.source))

    def within(self, value: Any) -> Any:
        for step in self.steps:
            value = _child(value, step)
        return value

    def number(self, content: Content) -> exact_json.Number | None:
        """The value, if it is a number that no tool could read as another."""
        value = getattr(content, self.source)
        # Many frameworks merge the query and the body into one set of parameters.
        rival = {"body": content.query, "query": content.body}.get(self.source)
        if _spellings(rival, self.steps[0]) or (self.source == "query" and content.may_hide_fields):
            return None
        for step in self.steps:
            if _spellings(value, step) > 1:
                return None
            value = _child(value, step)
        if self.source == "body" and content.kind is BodyKind.JSON:
            return value if type(value) in (int, Decimal) else None
        if isinstance(value, str) and _DECIMAL_TEXT.fullmatch(value):
            return exact_json.number(value)
        return None

    def removed_from(self, value: Any, depth: int = 0) -> Any:
        """A copy of the field's source without the field, nor the objects that this empties."""
        step, last = self.steps[depth], depth + 1 == len(self.steps)
        if isinstance(value, dict) and step in value:
            copy = dict(value)
            if not last:
                copy[step] = self.removed_from(value[step], depth + 1)
            if last or copy[step] == {}:
                del copy[step]
            return copy
        if isinstance(value, list) and _is_index(step, value):
            items = list(value)
            items[int(step)] = None if last else self.removed_from(value[int(step)], depth + 1)
            return items
        return value


@lru_cache(maxsize=4096)
def field(selector: str) -> Field:
    """Parse a selector; `body.a[b]` and `body.a.b` are one field. Raises ValueError."""
    if not _SELECTOR.fullmatch(selector) or not selector.isprintable():
        raise ValueError(f"{selector!r} is not a field, such as body.amount")
    source, *steps = (bracketed or dotted for bracketed, dotted in _STEP.findall(selector))
    if source not in _SOURCES or not steps:
        hint = "body.amount" if source in _SOURCES else f"body.{selector}"
        raise ValueError(f"a field starts with body., query. or path.: try {hint!r}")
    return Field(source, tuple(steps))


def as_text(value: Any) -> str | None:
    """A single value as text, so that 42 and "42" are the same. None for anything else."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Decimal):
        return format(value, "f")
    return str(value) if isinstance(value, str | int) else None


def _child(value: Any, step: str) -> Any:
    if isinstance(value, dict):
        return value.get(step)
    if isinstance(value, list) and _is_index(step, value):
        return value[int(step)]
    return None


def _is_index(step: str, items: list[Any]) -> bool:
    return step.isascii() and step.isdigit() and int(step) < len(items)


def _spellings(members: Any, name: str) -> int:
    """How many members a lenient tool could take for `name`, such as `Name` and `[name]`."""
    if not members or not isinstance(members, dict):
        return 0
    wanted = name.casefold()
    return [
        member.lstrip("[]").replace("]", "[").partition("[")[0].strip()
        for member in map(str.casefold, members)
        if wanted in member
    ].count(wanted)
