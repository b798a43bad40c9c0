"""Requests that the gateway makes from a template. A value stays a value, whatever it holds."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from gateway.model.problems import invalid
from gateway.model.request import paths
from gateway.model.request.fields import as_text

# With the dots, a value may span several segments of a path.
PLACEHOLDER = re.compile(r"\{([^{}]*?)(\.\.\.)?\}")
UPSTREAM_KEY = "upstream_key"
_MAX_TARGET_LENGTH = 8000

ValueOf = Callable[[str], Any]  # a placeholder's string or number; it raises where there is none


def names(template: Any) -> Iterator[str]:
    if isinstance(template, str):
        yield from (found[1] for found in PLACEHOLDER.finditer(template))
    elif isinstance(template, dict | list):
        for each in template.values() if isinstance(template, dict) else template:
            yield from names(each)


def is_target(template: str) -> bool:
    return re.fullmatch(r'/[!"$-z|~]*', PLACEHOLDER.sub("x", template)) is not None


def filled(template: Any, value_of: ValueOf, within_text: ValueOf | None = None) -> Any:
    """`within_text` gives the values of fields that are only a part of a string."""
    if isinstance(template, dict):
        return {name: filled(each, value_of, within_text) for name, each in template.items()}
    if isinstance(template, list):
        return [filled(each, value_of, within_text) for each in template]
    if not isinstance(template, str):
        return template
    if alone := PLACEHOLDER.fullmatch(template):
        return value_of(alone[1])  # it keeps its type
    part_of = within_text or value_of
    return PLACEHOLDER.sub(lambda found: as_text(part_of(found[1])) or "", template)


def target(template: str, value_of: ValueOf) -> tuple[str, str]:
    """The path and the query."""

    def encoded(found: re.Match[str]) -> str:
        text = as_text(value_of(found[1])) or ""
        if found[2] and "" in text.split("/"):
            raise invalid(f"The value of {found[1]} has an empty segment.")
        return quote(text, safe="/" if found[2] else "")

    text = PLACEHOLDER.sub(encoded, template)
    if len(text) > _MAX_TARGET_LENGTH:
        raise invalid("The fields that this effect is known by are too long for a URL.")
    path, _, query = text.partition("?")
    paths.loosest_segments(path)
    return path, query
