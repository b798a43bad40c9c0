"""What the answer to a probe shows: whether this effect, and no other, is among its records."""

import html
import json
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal, DecimalException
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gateway.model.answers import bodies, pages
from gateway.model.effect import Probe
from gateway.model.expressions import is_true
from gateway.model.messages import Answer
from gateway.model.probes import Wanted
from gateway.model.problems import Problem
from gateway.model.request import exact_json
from gateway.model.request.fields import Field, as_text, field

_MAX_NESTING = 200
_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:$|[T ]\d)")
_SHORTEST_CUT = 32  # tools cut long text to fit a column
# It matches a member's name, without its case and punctuation.
_COUNT = re.compile(
    r"(total|num)?(size|hits|matches|results|found)|total|n|\w*(?<!ac)(?<!dis)count"
)


class Finding(Struct, frozen=True):
    happened: bool | None  # None where the answer shows neither
    record: bytes | None = None  # the effect's own, as JSON
    why: str = ""  # it shows neither


def find(probe: Probe, wanted: list[Wanted], answer: Answer) -> Finding:
    if answer.status == 404 and probe.found is None:
        # Where a list was expected, a 404 is more likely a wrong URL than an absent effect.
        return Finding(False)
    if answer.status != 200 or not answer.whole:
        return _neither(f"it is {answer.status if answer.whole else 'too large'}")
    try:
        document = exact_json.parse(answer.body, _MAX_NESTING)
    except Problem:
        return _neither("it is not JSON")  # a login page, perhaps
    if isinstance(document, dict) and document.keys() == {"result"}:
        document = _unwrapped(probe, document["result"])
        answer = replace(answer, body=json.dumps(document, default=str).encode())
    if (member := bodies.failing_member(answer)) and probe.found != f"body.{member}":
        return _neither(f"its `{member}` reports a failure")

    holder, last, value = None, "", document
    if probe.found not in (None, "body"):
        *parents, last = field(str(probe.found)).steps
        holder = Field("body", tuple(parents)).within(document)
        if not (isinstance(holder, dict) and last in holder):
            return _neither(f"it has no {probe.found}")
        value = holder[last]
    if not is_true(value) and probe.found is None:
        return _neither("it is empty")  # a search with no results needs `found` to be read
    is_count = bool(_COUNT.fullmatch(_loosely(last))) and str(value).isdecimal()
    if is_count and str(value) not in ("0", "1"):
        return _neither("it counts several records")
    records = _records(value, holder, wanted)
    if holder is None and isinstance(value, dict) and _is_a_listing(value, wanted):
        return _neither("it is a list of records; name that in `found`")
    # A member that no record has may be a slip in `where`.
    unknown = [each for each in wanted if not any(_member_of(one, each) for one in records)]
    matches = [_matches(record, wanted, unknown) for record in records]
    if matches.count(True) > 1:
        return _neither(f"{matches.count(True)} records match; `where` can tell them apart")
    if True in matches:
        record = records[matches.index(True)]
        if type(record) is dict and not (is_count or value is True):
            with suppress(Problem):
                return Finding(True, exact_json.canonical(record))
        return Finding(True)
    if None in matches:
        return _neither("a record may be this effect's, in another spelling; see `where`")
    if _may_be_a_page(probe, value, holder):
        searched = [each.value for each in wanted]
        if why := pages.why_incomplete(probe, answer, document, len(records), searched):
            return _neither(why)
    return Finding(False)


def _may_be_a_page(probe: Probe, value: Any, holder: Any) -> bool:
    """Not so a flag that says no, the one object at a URL, or a plain member of an object."""
    if isinstance(value, list) or probe.complete_when is not None:
        return True
    return not (value is False or probe.found is None or "id" in (holder or {}))


def _unwrapped(probe: Probe, inner: Any) -> Any:
    """The Python SDK of MCP puts a list, or JSON as text, in `result`."""
    if isinstance(inner, str):
        with suppress(Problem):
            inner = exact_json.parse(inner.encode(errors="replace"), _MAX_NESTING)
    is_named = probe.found not in (None, "body") and field(str(probe.found)).steps[0] == "result"
    return {"result": inner} if is_named else inner


def _records(value: Any, holder: Any, wanted: list[Wanted]) -> list[Any]:
    if not is_true(value):
        return []
    if isinstance(value, list):
        return value
    # A flag, a count or an id says that the object around it is the record.
    is_flag = holder is not None and not isinstance(value, dict) and not _is_prose(value, wanted)
    return [holder if is_flag else value]


def _is_prose(value: Any, wanted: list[Wanted]) -> bool:
    """Such as "No results", or another record's title."""
    return isinstance(value, str) and " " in value and all(value != e.value for e in wanted)


def _is_a_listing(body: dict[str, Any], wanted: list[Wanted]) -> bool:
    is_a_record = "id" in map(str.lower, body) or any(_member_of(body, each) for each in wanted)
    return not is_a_record and any(isinstance(each, list) for each in body.values())


def _matches(record: Any, wanted: list[Wanted], unknown: list[Wanted]) -> bool | None:
    """None unless it is surely this effect's, or surely not. A wrong "not" makes a duplicate."""
    results: list[bool | None] = [None] if _is_prose(record, wanted) else []
    for each in wanted:
        if found := _member_of(record, each):
            value, is_decisive = found
            same = _equal(value, each.value)
            is_decisive &= value is not None or each.required
            results.append(same if same or is_decisive else None)
        elif each.required:
            results.append(None if each in unknown else False)
    return False if False in results else None if None in results else True


def _member_of(record: Any, wanted: Wanted) -> tuple[Any, bool] | None:
    for member, is_decisive in wanted.members:
        holder = Field("body", member.steps[:-1]).within(record)
        value = member.within(record)
        if value is not None or (isinstance(holder, dict) and member.steps[-1] in holder):
            return value, is_decisive
    return None


def _equal(found: Any, wanted: Any) -> bool | None:
    if isinstance(found, dict | list):  # expanded, as a customer's id into the customer
        inner = found.values() if isinstance(found, dict) else found
        return as_text(wanted) in map(as_text, inner) or None
    one, other = as_text(found), as_text(wanted)
    if one is None or other is None or one == other:
        return one == other
    with suppress(DecimalException):
        if Decimal(one) == Decimal(other):
            return not (isinstance(found, str) and isinstance(wanted, str)) or None
    start = one.removesuffix("...").removesuffix("…")
    is_cut = (len(one) >= _SHORTEST_CUT or start != one) and other.startswith(start.rstrip())
    if is_cut or _loosely(one) == _loosely(other) or (_DATE.match(one) and _DATE.match(other)):
        return None
    return False


def _loosely(text: str) -> str:
    """Tools change the case, accents, markup, spacing and punctuation of what they store."""
    plain = html.unescape(re.sub(r"</?\w[^<>]{0,200}>", "", text))
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKD", plain).casefold())


def _neither(why: str) -> Finding:
    return Finding(None, why=why)
