"""How a tool names its calls, and which calls an edit of that moves to another action."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from urllib.parse import quote

from msgspec import Struct

from gateway.model import expressions, mcp
from gateway.model.problems import Problem
from gateway.model.request.paths import METHODS, READ_METHODS
from gateway.model.request.router import Router
from gateway.model.request.routes import Route, Segment, route

_ANY_VALUE = "~"  # stands for a parameter's value that no route spells out
_UNMATCHED = [(method, path) for method in METHODS for path in ("/", f"/{_ANY_VALUE}" * 32)]


class Named(Struct, frozen=True, omit_defaults=True):
    """An operation, or what calls that match none are named after."""

    name: str
    match: str
    when: str | None = None
    is_read: bool = False
    deny_get: bool = False


class Naming(Struct, frozen=True, dict=True):
    operations: tuple[Named, ...] = ()
    allows_unmatched: bool = False
    by_path: bool = True  # or else `match` is an MCP tool's or a mutation's name
    allows_reads: bool = True  # that match nothing

    @cached_property
    def router(self) -> Router:
        routed = self.operations if self.by_path else ()
        return Router({each.name: (route(each.match), each.when) for each in routed})

    @cached_property
    def not_by_get(self) -> Router:
        denying = (each for each in self.operations if each.deny_get)
        return Router({e.name: (replace(route(e.match), method="GET"), None) for e in denying})

    @cached_property
    def by_name(self) -> dict[str, Named]:
        return {each.name: each for each in self.operations}


class Move(Struct, frozen=True):
    old: Named
    new: Named | None  # None where the calls are now refused


IsRead = Callable[[str, str], bool]  # whether a profile takes this method and path for a read
_Tried = tuple[Named | None, ...]  # in order; the last has no `when`, and None refuses


def moves(old: Naming, new: Naming, is_read: IsRead, is_renamed: bool = False) -> list[Move]:
    """Conditions are not solved: two that differ are taken to hold in any combination.

    Where the tool `is_renamed`, calls that keep their operation move too.
    """
    if old.by_path != new.by_path:
        return [Move(each, None) for each in old.operations]
    if old.by_path:
        tried = [
            (_tried(old, *sample, is_read), _tried(new, *sample, is_read))
            for sample in dict.fromkeys((*_samples(old.router, new.router), *_UNMATCHED))
        ]
        tried += _by_get(old, new, is_read)
    else:
        names = dict.fromkeys(each.match for each in (*old.operations, *new.operations))
        tried = [(_tried_by_name(old, name), _tried_by_name(new, name)) for name in names]
    pairs = (pair for pair in dict.fromkeys(tried) if is_renamed or pair[0] != pair[1])
    found = dict.fromkeys(each for pair in pairs for each in _possible(*pair))
    return [each for each in found if is_renamed or not _stays(each)]


def _by_get(old: Naming, new: Naming, is_read: IsRead) -> Iterator[tuple[_Tried, _Tried]]:
    """A GET that `deny_get` refused is a call of that operation, should it now pass."""
    for method, path in dict.fromkeys(_samples(old.not_by_get, new.not_by_get)):
        before, after = (_denying(each, path) for each in (old, new))
        if before and not after and method == "GET":
            yield (Named(before, ""),), _tried(new, method, path, is_read)
        elif after and not before and not old.router.overlapping(route(f"GET {path}")):
            yield _tried(old, method, path, is_read), (None,)


def _denying(naming: Naming, path: str) -> str | None:
    found = naming.not_by_get.overlapping(route(f"GET {path}"))
    return found[0].names[0] if found else None


def _stays(move: Move) -> bool:
    old, new = move.old, move.new
    return new is not None and (old.name, old.is_read) == (new.name, new.is_read)


def _possible(before: _Tried, after: _Tried) -> Iterator[Move]:
    failed: set[str | None] = set()
    after = _reachable(after)
    for old in filter(None, _reachable(before)):
        for new in after:
            when = new.when if new else None
            if when is None or not (when in failed or _clash(old.when, when)):
                yield Move(old, new)
            if when == old.when:
                break
        failed.add(old.when)


def _reachable(tried: _Tried) -> _Tried:
    """Of two with one condition, the second gets no call."""
    first: dict[str | None, Named | None] = {}
    for each in tried:
        first.setdefault(each.when if each else None, each)
    return tuple(first.values())


def _clash(one: str | None, other: str) -> bool:
    """Whether they want two values of one field."""
    first, second = one and expressions.equality(one), expressions.equality(other)
    return bool(first and second and first[0] == second[0] and first[1] != second[1])


def _tried(naming: Naming, method: str, path: str, is_read: IsRead) -> _Tried:
    try:
        endpoints = naming.router.find(method, path)
    except Problem:
        return (None,)
    tried: list[Named] = []
    for endpoint, _ in endpoints:
        tried += [each for name in endpoint.names if (each := naming.by_name[name]).when]
        if name := endpoint.choice.otherwise:
            return (*tried, naming.by_name[name])
    if method in READ_METHODS or is_read(method, path):
        name = method.lower() if method in READ_METHODS else "get"
        return (*tried, Named(name, "", is_read=True) if naming.allows_reads else None)
    return (*tried, Named(method.lower(), "") if naming.allows_unmatched else None)


def _tried_by_name(naming: Naming, name: str) -> _Tried:
    alike = [each for each in naming.operations if each.match == name]
    unmatched = Named(mcp.spelled(name), "") if naming.allows_unmatched else None
    last = next((each for each in alike if each.when is None), unmatched)
    return (*(each for each in alike if each.when), last)


def _samples(old: Router, new: Router) -> Iterator[tuple[str, str]]:
    """A request for each route, and for each two that overlap, which no narrower route takes."""
    routes = {each.route.shape: each.route for each in (*old.endpoints, *new.endpoints)}.values()
    longest = max((len(each.segments) for each in routes), default=0)
    for one in routes:
        for other in (one, *(each.route for side in (old, new) for each in side.overlapping(one))):
            for path in _paths(one, other, longest):
                yield one.method, path
                if one.method == "GET":
                    yield "HEAD", path


def _paths(one: Route, other: Route, longest: int) -> Iterator[str]:
    least = max(len(one.segments), len(other.segments))
    for length in range(least, longest + 2 if one.has_rest and other.has_rest else least + 1):
        pairs = zip(_stretched(one, length), _stretched(other, length), strict=False)
        yield "/" + "/".join(quote(_text(*pair), safe="") for pair in pairs)


def _stretched(short: Route, length: int) -> Sequence[Segment]:
    """With its `{name...}` as several segments."""
    if not short.has_rest or len(short.segments) == length:
        return short.segments
    *first, (before, after) = (each.texts for each in short.segments)
    between = [("", "")] * (length - len(short.segments) - 1)
    return [Segment(texts) for texts in (*first, (before, ""), *between, ("", after))]


def _text(one: Segment, other: Segment) -> str:
    if (literal := one.literal or other.literal) is not None:
        return literal
    start, end = (max(one.texts[at], other.texts[at], key=len) for at in (0, -1))
    return _ANY_VALUE.join((start, *one.texts[1:-1], *other.texts[1:-1], end))
