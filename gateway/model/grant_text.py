"""Reading what an operator types for a caller or a grant."""

import re
from datetime import datetime, timedelta
from decimal import Decimal

from gateway.model import patterns
from gateway.model.budgets import CALLS, Budget, Window
from gateway.model.problems import invalid, shown
from gateway.model.request import exact_json
from gateway.model.request.fields import field

_CALLER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,127}")
_ACTION_GLOB = re.compile(rf"[A-Za-z0-9_./*%-]{{1,{patterns.MAX_LENGTH}}}")
_AMOUNT = re.compile(r"[0-9]{1,30}(\.[0-9]{1,30})?")
_DURATION = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([smhdw])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_MAX_DURATION = timedelta(days=36_600)


def is_caller_name(name: str) -> bool:
    return _CALLER_NAME.fullmatch(name) is not None


def check_caller_name(name: str) -> None:
    if not is_caller_name(name):
        raise invalid(
            f"{shown(name)} cannot name a caller. Use up to 128 letters, digits and _ . @ -"
        )


def check_action(glob: str) -> None:
    if not _ACTION_GLOB.fullmatch(glob):
        raise invalid(f"{shown(glob)} is not an action. Write tool.operation; * matches anything.")
    if "." not in glob and "*" not in glob:
        raise invalid(f"An action is tool.operation. For all of this tool's, write '{glob}.*'.")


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


def parse_amount(text: str) -> Decimal:
    if not _AMOUNT.fullmatch(text.strip()):
        raise invalid(
            f"{shown(text)} is not a limit. Write digits with an optional decimal point, such "
            "as 1000 or 99.50: no sign, unit or thousands separator."
        )
    return Decimal(exact_json.number(text.strip()))


def expiry(text: str, now: datetime) -> datetime:
    """Read a duration, such as 90m, or a time with its offset."""
    if duration := _DURATION.fullmatch(text.strip()):
        span = timedelta(seconds=float(duration[1]) * _UNIT_SECONDS[duration[2]])
    else:
        try:
            span = datetime.fromisoformat(text.strip()) - now
        except (ValueError, TypeError):
            raise invalid(
                f"{shown(text)} is no expiry. Write a duration (30s, 15m, 1h, 7d, 2w) or a time "
                "with its offset (2031-01-31T17:00Z)."
            ) from None
    if not timedelta(0) < span <= _MAX_DURATION:
        raise invalid(f"The expiry {shown(text)} must lie in the future, within 100 years.")
    return now + span
