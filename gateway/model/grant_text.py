"""Reading what an operator types for a caller or a grant."""

import re
from collections.abc import Hashable, Iterable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Self

from msgspec import Struct
from msgspec.structs import asdict

from gateway.model import patterns
from gateway.model.budgets import CALLS, Budget, Window
from gateway.model.call import Role
from gateway.model.grants import Grant
from gateway.model.problems import invalid, shown
from gateway.model.request import exact_json
from gateway.model.request.fields import field

_CALLER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,127}")
_ACTION_GLOB = re.compile(rf"[A-Za-z0-9_./*%-]{{1,{patterns.MAX_LENGTH}}}")
_AMOUNT = re.compile(r"[0-9]{1,30}(\.[0-9]{1,30})?")
_DURATION = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([smhdw])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
MAX_DURATION = timedelta(days=36_600)
_MAX_APPROVALS = 10
_MAX_GROUPS = 100
_MAX_SUBJECT_LENGTH = 1000

Pairs = Iterable[tuple[str, str]]


class GrantTerms(Struct, frozen=True):
    """What an operator chooses of a grant."""

    action: str
    max: dict[str, Decimal] = {}
    approve_over: dict[str, Decimal] = {}
    budgets: tuple[Budget, ...] = ()
    approvers: str | None = None
    approvals: int = 1
    expires_at: datetime | None = None

    @classmethod
    def of(cls, grant: Grant) -> Self:
        return cls(*(getattr(grant, name) for name in cls.__struct_fields__))

    @property
    def meaning(self) -> Hashable:
        """Equal for terms that differ only in spelling and order."""
        limits = map(frozenset, (self.max.items(), self.approve_over.items(), self.budgets))
        pattern = patterns.canonical(self.action)
        return pattern, *limits, self.approvers, self.approvals, self.expires_at

    def grant(self, grant_id: str, caller: str, now: datetime) -> Grant:
        return Grant(id=grant_id, caller=caller, created_at=now, **asdict(self))


def is_caller_name(name: str) -> bool:
    return _CALLER_NAME.fullmatch(name) is not None


def check_caller_name(name: str) -> None:
    if not is_caller_name(name):
        raise invalid(
            f"{shown(name)} cannot name a caller. Use up to 128 letters, digits and _ . @ -"
        )


def check_group(name: str) -> None:
    if not is_caller_name(name):
        raise invalid(
            f"{shown(name)} cannot name a group. Use up to 128 letters, digits and _ . @ -"
        )


def groups(role: Role, names: Iterable[str]) -> tuple[str, ...]:
    """Sorted, and each once."""
    found = tuple(sorted(set(names)))
    for name in found:
        check_group(name)
    if found and role not in (Role.APPROVER, Role.OPERATOR):
        raise invalid(f"Groups are for callers that approve, and the role {role} does not.")
    if len(found) > _MAX_GROUPS:
        raise invalid(f"A caller can be in at most {_MAX_GROUPS} groups.")
    return found


def check_approvals(count: int) -> None:
    if not 1 <= count <= _MAX_APPROVALS:
        raise invalid(f"The number of approvals must be from 1 to {_MAX_APPROVALS}.")


def check_subject(subject: str) -> None:
    tidy = subject.isprintable() and subject == subject.strip()
    if not tidy or not 0 < len(subject) <= _MAX_SUBJECT_LENGTH:
        raise invalid(
            f"A subject is the token's `sub`: 1 to {_MAX_SUBJECT_LENGTH} printable characters, "
            "with no space at either end."
        )


def check_action(glob: str) -> None:
    if not _ACTION_GLOB.fullmatch(glob):
        raise invalid(f"{shown(glob)} is not an action. Write tool.operation; * matches anything.")
    if "." not in glob and "*" not in glob:
        raise invalid(f"An action is tool.operation. For all of this tool's, write '{glob}.*'.")


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.rpartition("=")
    if not equals:
        raise invalid(f"{shown(text)} lacks an '='. Write FIELD=N, such as body.amount=100.")
    return name, value


def limits(pairs: Pairs) -> dict[str, Decimal]:
    found: dict[str, Decimal] = {}
    for name, amount in (limit(*pair) for pair in pairs):
        if found.setdefault(name, amount) != amount:
            raise invalid(f"The field {name} has two different limits. Give one.")
    return found


def distinct_budgets(found: Iterable[Budget]) -> tuple[Budget, ...]:
    every = tuple(found)
    if len({(each.field, each.window, each.by_user) for each in every}) < len(every):
        raise invalid("Two budgets have the same field and period. Give one.")
    return every


def limit(selector: str, amount: str) -> tuple[str, Decimal]:
    """A field, spelled the one way, and its limit."""
    try:
        parsed = field(selector.strip())
    except ValueError as error:
        raise invalid(f"{error}.") from None
    dotted = not any("." in step for step in parsed.steps)
    name = ".".join((parsed.source, *parsed.steps)) if dotted else selector.strip()
    return name, parse_amount(amount)


def budget(selector: str, allowance: str) -> Budget:
    """From `body.amount` or `calls`, and `500/day` or `500/day/user`."""
    amount, _, window = "/".join(map(str.strip, allowance.lower().split("/"))).partition("/")
    by_user = window.endswith("/user")
    try:
        period = Window(window.removesuffix("/user"))
    except ValueError:
        raise invalid(
            f"{shown(allowance)} is no budget. Write an amount and a period, such as 500/day; "
            f"the periods are {', '.join(Window)}. Add /user to give it to each user."
        ) from None
    if selector.strip().lower() != CALLS:
        return Budget(*limit(selector, amount), period, by_user)
    calls = parse_amount(amount)
    if calls != calls.to_integral_value():
        raise invalid(f"A budget of calls is a whole number, and {shown(amount)} is not.")
    return Budget(CALLS, calls, period, by_user)


def amount_text(amount: Decimal) -> str:
    # Written out in full, "1e999999999" would fill the memory before it was refused.
    return f"{amount:f}" if abs(amount.adjusted()) < 100 else str(amount)


def parse_amount(text: str) -> Decimal:
    if not _AMOUNT.fullmatch(text.strip()):
        raise invalid(
            f"{shown(text)} is not a limit. Write digits with an optional decimal point, such "
            "as 1000 or 99.50: no sign, unit or thousands separator."
        )
    return Decimal(exact_json.number(text.strip()))


def fixed_expiry(text: str) -> datetime:
    """Read a time with its offset, which may have passed."""
    fix = "Write a time with its offset, such as 2031-01-31T17:00:00Z."
    if _DURATION.fullmatch(text.strip()):
        raise invalid(f"A duration would begin anew each time the file is applied. {fix}")
    try:
        if (time := datetime.fromisoformat(text.strip())).tzinfo is not None:
            return time.astimezone(UTC)
    except (ValueError, OverflowError):
        pass
    raise invalid(f"{shown(text)} is no expiry. {fix}")


def duration(text: str) -> timedelta | None:
    found = _DURATION.fullmatch(text.strip())
    return timedelta(seconds=float(found[1]) * _UNIT_SECONDS[found[2]]) if found else None


def expiry(text: str, now: datetime) -> datetime:
    """Read a duration, such as 90m, or a time with its offset."""
    if (span := duration(text)) is None:
        try:
            span = datetime.fromisoformat(text.strip()) - now
        except (ValueError, TypeError):
            raise invalid(
                f"{shown(text)} is no expiry. Write a duration (30s, 15m, 1h, 7d, 2w) or a time "
                "with its offset (2031-01-31T17:00Z)."
            ) from None
    if not timedelta(0) < span <= MAX_DURATION:
        raise invalid(f"The expiry {shown(text)} must lie in the future, within 100 years.")
    return now + span
