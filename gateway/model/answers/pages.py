"""Whether the answer to a probe holds every record that the tool has for it.

Pagination has endless spellings, so whatever is not known to be harmless may lead to another page.
All names here are matched in lower case, without punctuation.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

from gateway.model import expressions
from gateway.model.answers import bodies
from gateway.model.effect import Probe
from gateway.model.expressions import is_true
from gateway.model.messages import Answer, header
from gateway.model.request.fields import field

# A tool can cut a list short and not say so. No page is this short, unless it was asked to be.
_SHORTEST_PAGE = 5
_MAX_DEPTH = 4
_SHOWN_NAME_LENGTH = 64

_OTHER_PAGE = re.compile(r"""rel\s*=\s*"?(?:[\w ]* )?(?:next|prev|previous)\b""", re.IGNORECASE)
_MORE = re.compile(
    r"(has|is|odata|x|xms)?(more|next|prev(?!iew)|truncated|continuation|incomplete|partial)\w*|timedout"
)
_PAGES = re.compile(r"x?(wp)?(total|num|nb)?pages|x?(last|total)page|pagecount")
_TOTAL = re.compile(r"(x|xwp|odata)?total(count|size|results|items|records|entries|elements|hits)?")
_PAGE_SIZE = re.compile(r"x?(limit|perpage|(page)?size|max(results|items|records)?|top|first|take)")
# Where one of these is empty, or one of the next is true, the tool says that the list ends.
_CONTINUES = re.compile(r"(has|odata|x)?(more|next(page)?(cursor|token|link|ur[il])?)|istruncated")
_ENDS = re.compile(r"is(last|lastpage)|lastpage")
_ABOUT_PAGES = re.compile(r"(response)?meta(data)?|paging|pagination|pageinfo|links|cursors?")
_HARMLESS_MEMBER = re.compile(
    r"ok|success|object|kind|type|url|uri|self|href|etag|query|q|took|(request|trace)id|timestamp"
    r"|(api)?version|odatacontext|first(page)?(url|uri)?"
)
_SUCCESS = re.compile(r"ok|success(ful)?|succeeded|200")
_HARMLESS_HEADER = re.compile(
    r"date|server(timing)?|connection|keepalive|transferencoding|vary|via|age|etag|expires|pragma"
    r"|allow|link|lastmodified|setcookie|altsvc|nel|reportto|reportingendpoints|p3p|expectct"
    r"|(x?content(?!range)|accept|accesscontrol|crossorigin|cf|effect|xenvoy|xb3|xgithub)\w*"
    r"|x(frameoptions|xssprotection|poweredby|servedby|timer|runtime|downloadoptions|robotstag)"
    r"|x(dnsprefetchcontrol|amzcf(id|pop))|stricttransportsecurity|trace(parent|state)"
    r"|\w*(cache(control|status|hits)?|policy|policies|version|scopes|(response|process)time)"
    r"|\w*(ratelimit\w*|(request|req|trace|correlation)id)"
)


def why_incomplete(
    probe: Probe, answer: Answer, document: Any, count: int, searched: list[Any]
) -> str:
    """Empty where the `count` records that `probe.found` names are shown to be all."""
    if probe.complete_when is not None:
        return "" if _holds(probe.complete_when, answer) else "`probe.complete_when` does not hold"
    way = () if probe.found in (None, "body") else field(str(probe.found)).steps
    members = list(_around(document, way)) if way else []
    headers = [(name, _plain(name), value, True) for name, value in answer.headers]
    both = [*members, *headers]
    if _OTHER_PAGE.search(header(answer.headers, "link")):
        return _advice("its Link header names another page")
    for shown, name, value, _ in both:
        if _says_more(name, value, count):
            return _advice(f"its {_quoted(shown)} says that it has more pages")
    if any(is_ours and _says_last(name, value) for _, name, value, is_ours in both):
        return ""

    is_counted_in_body = any(_counts_all(name, value, count) for _, name, value, _ in members)
    for shown, name, value, _ in members:
        is_echo = isinstance(value, str) and value in searched
        if not (is_echo or _is_harmless(name, value, count) or _HARMLESS_MEMBER.fullmatch(name)):
            return _advice(f"its member {_quoted(shown)} may lead to another page")
    for shown, name, value, _ in () if is_counted_in_body else headers:
        if not (_is_harmless(name, value, count) or _HARMLESS_HEADER.fullmatch(name)):
            return _advice(f"its header {_quoted(shown)} may lead to another page")
    if any(is_ours and _counts_all(name, value, count) for _, name, value, is_ours in both):
        return ""
    sizes = [_number(value) for _, name, value, _ in both if _PAGE_SIZE.fullmatch(name)]
    may_be_full = count >= _SHORTEST_PAGE or count in (*sizes, *map(_number, _asked(probe)))
    if count and may_be_full:
        return _advice(f"it may be a full page of {count}, and does not say that it is the last")
    return ""


def _holds(expression: str, answer: Answer) -> bool | None:
    headers = {name: header(answer.headers, name) for name, _ in answer.headers}
    try:
        known = {"status": answer.status, "headers": headers, "body": bodies.parse(answer)}
    except bodies.Unreadable:
        return None
    return expressions.holds(expression, known)


def _says_more(name: str, value: Any, count: int) -> bool:
    if _PAGES.fullmatch(name) and (pages := _number(value)) is not None:
        return pages > 1
    if _TOTAL.fullmatch(name):
        return (_number(value) or 0) > count
    return bool(_MORE.fullmatch(name)) and is_true(value)


def _says_last(name: str, value: Any) -> bool:
    if _ENDS.fullmatch(name):
        return value is True
    return bool(_CONTINUES.fullmatch(name)) and value in (None, False, "", "false")


def _counts_all(name: str, value: Any, count: int) -> bool:
    if _PAGES.fullmatch(name):
        return _number(value) in (0, 1)
    return bool(_TOTAL.fullmatch(name)) and _number(value) == count


def _is_harmless(name: str, value: Any, count: int) -> bool:
    """By its value. `false` is not, since its name may mean "finished"."""
    number = _number(value)
    if name in ("status", "code", "statuscode", "message"):
        return not value or bool(_SUCCESS.fullmatch(str(value).lower()))
    if name in ("page", "xpage", "currentpage", "pagenumber"):
        return number in (0, 1)
    if name in ("offset", "start", "startat", "skip") and number == 0:
        return True
    return (
        value in (None, "", [], {})
        or _counts_all(name, value, count)
        or (name in ("count", "resultcount", "xcount") and number == count)
        or (number is not None and bool(_PAGE_SIZE.fullmatch(name)))
        or (not is_true(value) and bool(_MORE.fullmatch(name) or name in ("error", "errors")))
    )


def _around(
    holder: Any, way: tuple[str, ...], above: tuple[str, ...] = (), is_ours: bool = True
) -> Iterator[tuple[str, str, Any, bool]]:
    """The members beside the records, to which `way` leads: each one's path, plain name, value,
    and whether it surely speaks of this list, and not of another in the same answer."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        path, name = (*above, str(key)), _plain(str(key))
        has_members = value and isinstance(value, dict) and len(above) < _MAX_DEPTH
        if way and path[-1] == way[0]:
            if way[1:]:
                yield from _around(value, way[1:], path)
        elif has_members and not _MORE.fullmatch(name):
            yield from _around(value, (), path, is_ours and bool(_ABOUT_PAGES.fullmatch(name)))
        else:
            yield ".".join(path), name, value, is_ours


def _asked(probe: Probe) -> list[Any]:
    """Any of these may be a page's size."""
    if probe.arguments is not None:
        return list(json.loads(probe.arguments).values())
    return [value for _, value in parse_qsl(probe.request.partition("?")[2])]


def _number(value: Any) -> int | None:
    text = str(value)[:20] if type(value) in (int, str) else ""
    return int(text) if text.isdecimal() else None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name[:_SHOWN_NAME_LENGTH].lower())


def _quoted(name: str) -> str:
    return json.dumps(name[:_SHOWN_NAME_LENGTH])


def _advice(why: str) -> str:
    return (
        f"{why}. Narrow the probe's request, or say in `probe.complete_when` which answers hold "
        'every record, such as "!body.cursor", or "status == `200`" if the tool never pages'
    )
