"""Reading a file of callers and grants, and naming the line of each mistake in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, time
from decimal import Decimal
from difflib import get_close_matches
from typing import Any, TypeVar

from gateway.admin.apply.file import CallerEntry, CallersFile, Mistake, refusal
from gateway.admin.apply.toml_lines import Lines, Place
from gateway.admin.subject_links import Subject
from gateway.config import toml_files
from gateway.model import grant_text
from gateway.model.budgets import Budget
from gateway.model.call import Role
from gateway.model.grant_text import GrantTerms
from gateway.model.problems import Code, Problem, invalid, shown

Value = TypeVar("Value")
_Read = Callable[[Any, Place], Value]

_KINDS = {
    str: 'text, in "quotes"',
    int: "a whole number",
    list: "a list, in [brackets]",
    dict: "a table",
}


def read(name: str, content: bytes) -> CallersFile:
    try:
        text = toml_files.decode(name, content)
        document = toml_files.parse(name, text, parse_float=_number)
    except toml_files.Unreadable as error:
        raise invalid(str(error)) from None
    reader = _Reader(lines := Lines(text))
    callers = reader.table(document, (), callers=reader.callers).get("callers")
    if reader.mistakes:
        raise refusal(Code.REQUEST_INVALID, name, reader.mistakes)
    if not callers:
        raise invalid(f"{name} names no caller. Each is a table, such as [callers.support-bot].")
    return CallersFile(name, callers, lines)


class _Reader:
    """It goes on after a mistake, to find them all. What it returns is then of no use."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self.mistakes: list[Mistake] = []

    def table(
        self, value: Any, place: Place, required: tuple[str, ...] = (), **keys: _Read[Any]
    ) -> dict[str, Any]:
        found, before = {}, len(self.mistakes)
        for key, item in _typed(value, dict).items():
            with self._at((*place, key)):
                if key not in keys:
                    raise invalid(_unknown(key, list(keys), place))
                found[key] = keys[key](item, (*place, key))
        # A misspelt key is one mistake, and not two.
        if len(self.mistakes) == before and (missing := [k for k in required if k not in value]):
            raise invalid(f"This entry lacks {' and '.join(missing)}.")
        return found

    def callers(self, value: Any, place: Place) -> dict[str, CallerEntry]:
        found = {}
        for name, item in _typed(value, dict).items():
            with self._at((*place, name)):
                grant_text.check_caller_name(name)
                found[name] = self._caller(item, (*place, name))
        return found

    def _caller(self, value: Any, place: Place) -> CallerEntry:
        found = self.table(
            value,
            place,
            role=_role,
            groups=self._each(_checked(str, grant_text.check_group)),
            subjects=self._each(self._subject),
            grants=self._grants,
        )
        role_is_wrong = "role" in value and "role" not in found
        if "groups" in found and not role_is_wrong:
            with self._at((*place, "groups")):
                found["groups"] = grant_text.groups(found.get("role", Role.AGENT), found["groups"])
        return CallerEntry(**found)

    def _subject(self, value: Any, place: Place) -> Subject:
        found = self.table(
            value,
            place,
            ("issuer", "subject"),
            issuer=lambda item, _: _typed(item, str),
            subject=_checked(str, grant_text.check_subject),
        )
        return Subject(found.get("issuer", ""), found.get("subject", ""))

    def _grants(self, value: Any, place: Place) -> tuple[GrantTerms, ...]:
        if isinstance(value, dict):
            raise invalid("Begin each grant with two brackets: [[callers.NAME.grants]].")
        return self._each(self._grant)(value, place)

    def _grant(self, value: Any, place: Place) -> GrantTerms:
        found = self.table(
            value,
            place,
            ("action",),
            action=_checked(str, grant_text.check_action),
            max=self._limits,
            approve_over=self._limits,
            budgets=lambda item, at: grant_text.distinct_budgets(self._each(_budget)(item, at)),
            approvers=_checked(str, grant_text.check_group),
            approvals=_checked(int, grant_text.check_approvals),
            expires=lambda item, _: grant_text.fixed_expiry(_as_text(item)),
        )
        return GrantTerms(found.pop("action", ""), expires_at=found.pop("expires", None), **found)

    def _limits(self, value: Any, place: Place) -> dict[str, Decimal]:
        if not isinstance(value, dict):
            raise invalid('Write a table of fields and amounts, such as { "body.amount" = 500 }.')
        pairs = []
        for steps, amount in _flattened(value):
            with self._at((*place, *steps)):
                pair = ".".join(steps), _as_text(amount)
                grant_text.limit(*pair)
                pairs.append(pair)
        return grant_text.limits(pairs)

    def _each(self, read_one: _Read[Value]) -> _Read[tuple[Value, ...]]:
        def read_all(value: Any, place: Place) -> tuple[Value, ...]:
            found = []
            for index, item in enumerate(_typed(value, list)):
                with self._at((*place, index)):
                    found.append(read_one(item, (*place, index)))
            return tuple(found)

        return read_all

    @contextmanager
    def _at(self, place: Place) -> Iterator[None]:
        try:
            yield
        except Problem as problem:
            key = next(step for step in reversed(place) if isinstance(step, str))
            self.mistakes.append((self._lines.of(*place), f"{shown(key)}: {problem.detail}"))


def _unknown(key: str, keys: list[str], place: Place) -> str:
    if close := get_close_matches(key.lower(), keys, 1):
        return f"There is no such key. Did you mean {close[0]}?"
    is_caller = len(place) == 2
    hint = ' A name with a dot goes in quotes: [callers."a.b"].' if is_caller else ""
    return f"There is no such key. The keys here are: {', '.join(keys)}.{hint}"


def _typed(value: Any, kind: type[Value]) -> Value:
    if type(value) is not kind:  # to isinstance, `true` is a number
        raise invalid(f"Write {_KINDS[kind]}.")
    return value


def _checked(kind: type[Value], check: Callable[[Value], None]) -> _Read[Value]:
    def read_one(value: Any, _: Place) -> Value:
        check(typed := _typed(value, kind))
        return typed

    return read_one


def _role(value: Any, _: Place) -> Role:
    if _typed(value, str).lower() not in list(Role):
        raise invalid(f"{shown(value)} is no role. The roles are {', '.join(Role)}.")
    return Role(value.lower())


def _budget(value: Any, _: Place) -> Budget:
    return grant_text.budget(*grant_text.assignment(_typed(value, str)))


def _flattened(table: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Without quotes, TOML reads body.amount as a table within a table."""
    waiting: list[tuple[tuple[str, ...], Any]] = [((key,), item) for key, item in table.items()]
    for steps, item in waiting:
        if isinstance(item, dict) and item:
            waiting += [((*steps, key), inner) for key, inner in item.items()]
        else:
            yield steps, item


def _number(text: str) -> Decimal:
    try:
        return Decimal(text)
    except ArithmeticError:  # its exponent is too large even for a Decimal
        return Decimal("Infinity")


def _as_text(value: Any) -> str:
    """As it would be typed in a command, so that the same code judges it."""
    if type(value) in (int, Decimal):
        return grant_text.amount_text(Decimal(value))
    if isinstance(value, date | time):
        return value.isoformat()
    if not isinstance(value, str):
        raise invalid("Write one amount or time here, and no list, table, true or false.")
    return value
