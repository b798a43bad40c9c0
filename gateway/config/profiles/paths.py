"""The paths of a profile's calls. They count from the API's root, however much of it `url` has."""

import re
from urllib.parse import unquote

from gateway.model.request import paths, routes

_PARAMETER = re.compile(r"\{[^{}]*?(\.\.\.)?\}")
# No server decodes these, or takes one for the end of a segment.
_PLAIN = re.compile(r"(/[\w.~:@,=+-]+)+|/?", re.ASCII)


def check(template: str) -> None:
    """Raises ValueError."""
    if not template.startswith("/") or len(template.split()) != 1:
        raise ValueError('write a path without its method, such as "/orders/{id}/refunds"')
    routes.route(f"GET {template}")
    if not template.strip("/"):
        raise ValueError("every path ends so; leave `path` out")


class Paths:
    """With no template, every path is one of them."""

    def __init__(self, templates: tuple[str, ...]) -> None:
        # After a colon some APIs expect a verb, as in /jobs/7:cancel.
        self._exact = re.compile("|".join(_pattern(each, ":") for each in templates) or ".*")
        ends = "|".join(f"{_pattern(each, '')}$" for each in templates)
        self._end = re.compile(ends, re.IGNORECASE)

    def may_hold(self, base: str, path: str) -> bool:
        """By the path's end, in any spelling: an API may have the same calls under a prefix."""
        segments = (*base.split("/"), *paths.segments(path))
        whole = "".join(f"/{each.replace('/', '%2f')}" for each in segments if each)
        return self._end.search(whole.casefold()) is not None

    def surely_holds(self, base: str, path: str) -> bool:
        """By the whole of the caller's path, as it is written: any other might reach a write."""
        if not _PLAIN.fullmatch(path):
            return False
        return any(self._exact.fullmatch(start + path) for start in starts(base))


def starts(base: str) -> list[str]:
    """Each end of the path of a tool's URL, since the API's root may lie anywhere in it."""
    above = [f"/{each}" for each in base.split("/") if each]
    return ["".join(above[at:]) for at in range(len(above) + 1)]


def _pattern(template: str, barred: str) -> str:
    """No parameter holds a character of `barred`."""
    first, *rest = _PARAMETER.split(re.sub("/+", "/", template).rstrip("/"))
    pieces = (
        (f"[^\\0{barred}]+" if is_rest else f"[^/{barred}]+") + re.escape(unquote(text))
        for is_rest, text in zip(rest[::2], rest[1::2], strict=True)
    )
    return re.escape(unquote(first)) + "".join(pieces)
