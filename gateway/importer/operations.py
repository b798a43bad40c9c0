"""A description's writes as operations below a tool's `url`."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from gateway.importer import names, templates
from gateway.importer.description import Description, Write
from gateway.importer.templates import AND, Template
from gateway.model.problems import Problem
from gateway.model.request import paths
from gateway.model.request.router import Router
from gateway.model.request.routes import Route, route

_ORIGIN = re.compile(r"([^/]*//[^/]*)?")


@dataclass(frozen=True, slots=True)
class Imported:
    name: str
    route: Route
    when: str | None
    write: Write
    warnings: tuple[str, ...]
    deny_get: bool = False


@dataclass(frozen=True, slots=True)
class LeftOut:
    write: Write
    cause: str


def operations(description: Description, url: str | None) -> tuple[list[Imported], list[LeftOut]]:
    """Without `url`, or if no write lies below it, paths stay as the description has them."""
    found, left_out = [], []
    for write in description.writes:
        try:
            if write.method not in paths.METHODS:
                raise ValueError(f"the gateway passes only {', '.join(paths.METHODS)}")
            found.append((write, templates.template(write)))
        except ValueError as error:
            left_out.append(LeftOut(write, str(error)))
    placed = [_below(url, write, each) if url else None for write, each in found]
    if all(each is None for each in placed):
        placed = [each.segments for _, each in found]
    continued = {
        (write.method, _blank(segments[:length]))
        for (write, _), segments in zip(found, placed, strict=True)
        if segments
        for length in range(len(segments))
        if length and "...}" in segments[length - 1]
    }
    reads = _reads(description)
    uses = Counter(names.name(write) for write, _ in found)
    imported: dict[object, Imported] = {}
    routes: dict[object, Route] = {}
    for (write, template), segments in zip(found, placed, strict=True):
        try:
            if segments is None:
                raise ValueError("it is outside the tool's url")
            own, warnings = _route(write, segments, (write.method, _blank(segments)) in continued)
            when = AND.join(template.conditions) or None
            if twin := imported.get((own.shape, when)):
                raise ValueError(f"nothing tells its calls from those of {twin.name}")
        except ValueError as error:
            left_out.append(LeftOut(write, str(error)))
            continue
        if _origin(write.server) not in ("", _origin(description.servers[0])):
            warnings.append(f"The API serves it at {write.server}, which needs a tool of its own.")
        if write.why_not_a_read:
            warnings.append(
                f"This GET is taken for a write, since {write.why_not_a_read}. If it only reads, "
                "delete the operation."
            )
        name = names.name(write)
        imported[own.shape, when] = Imported(
            names.marked(name, write) if uses[name] > 1 else name,
            routes.setdefault(own.shape, own),  # one route has one set of parameters' names
            when,
            write,
            tuple(warnings),
            write.method == "POST" and not reads.overlapping(_as_get(template)),
        )
    # Of one route's operations the first that holds counts, so the more exact go first.
    order = {shape: at for at, shape in enumerate(routes)}
    return sorted(
        imported.values(), key=lambda e: (order[e.route.shape], -(e.when or "").count(AND))
    ), left_out


def _reads(description: Description) -> Router:
    routes: dict[str, tuple[Route, str | None]] = {}
    for path in description.reads:
        with suppress(ValueError):
            read = _as_get(templates.template(Write("GET", path, "", "", "", (), False)))
            routes[read.text] = read, None
            # The gateway also tries a path without its suffix, or with .json.
            stem = re.sub(r"\.[^./{}]*$", "", read.text)
            other = f"{stem}.json" if stem == read.text else stem
            routes[other] = route(other), None
    return Router(routes)


def _as_get(template: Template) -> Route:
    """A segment with a parameter is any segment here, so that this errs toward a match."""
    segments = [f"{{p{at}}}" if "{" in each else each for at, each in enumerate(template.segments)]
    if segments and "...}" in template.segments[-1]:
        segments[-1] = "{rest...}"
    return route(f"GET /{'/'.join(segments)}")


def _below(url: str, write: Write, template: Template) -> tuple[str, ...] | None:
    base, server = _segments(url), _segments(write.server)
    if any(re.search("[{}]", each) for each in server):
        return None
    whole = (*(templates.literal(each) for each in server), *template.segments)
    if len(whole) < len(base):
        return None
    for at, (given, described) in enumerate(zip(base, whole, strict=False)):
        # A url may fill in a parameter, such as an account's id.
        if unquote(given) != unquote(described) and not (at and described.startswith("{")):
            return None
    return whole[len(base) :]


def _route(write: Write, segments: tuple[str, ...], is_continued: bool) -> tuple[Route, list[str]]:
    """Raises ValueError."""
    written, warnings = list(segments), []
    for at, segment in enumerate(segments):
        # {name...} would also take the calls of a write whose path goes on after that parameter.
        may_take_rest = at == len(segments) - 1 and not is_continued and segment.count("{") == 1
        if not may_take_rest and (slashed := re.search(r"\{([\w-]+)\.\.\.\}", segment)):
            written[at] = segment.replace("...}", "}")
            warnings.append(
                f"{{{slashed[1]}}} may hold slashes, but more of a path can follow it. "
                "A call whose value has one does not match."
            )
    path = "/" + "/".join(written)
    try:
        paths.loosest_segments(path)
    except Problem:
        raise ValueError("the gateway refuses such a path, which tools read in two ways") from None
    return route(f"{write.method} {path}"), warnings


def _blank(segments: tuple[str, ...]) -> str:
    return re.sub(r"\{[^{}]*\}", "{}", "/".join(segments)).lower()


def _origin(url: str) -> str:
    return url.removesuffix(_ORIGIN.sub("", url, count=1))


def _segments(url: str) -> list[str]:
    path = url.removeprefix(_origin(url)).encode(errors="replace").decode()
    return [each for each in path.split("/") if each not in ("", ".")]
