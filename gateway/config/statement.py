"""A SQL tool's statement, with its `:name` parameters."""

import re
from dataclasses import dataclass
from functools import cache

# Quoted text and comments come first, so that a colon or semicolon inside them is left alone.
_TOKEN = re.compile(
    r"""
      (?P<comment>--[^\n]*|/\*.*?\*/)
    | (?<![\w$])[eE]'(?:[^'\\]|\\.|'')*' | '[^']*' | "[^"]*"
    | (?<![\w$])(?P<tag>\$(?:[A-Za-z_]\w*)?\$).*?(?P=tag)
    | :: | (?<!\w):(?P<name>[A-Za-z_]\w*)
    | (?P<end>;)
    """,
    re.VERBOSE | re.DOTALL,
)
# Anything else, COMMIT above all, could end the transaction that the promise rests on.
_VERBS = ("insert", "update", "delete", "merge", "select", "with", "call")


@dataclass(frozen=True, slots=True)
class Statement:
    text: str  # with $1, $2, ...
    parameters: tuple[str, ...]


@cache
def statement(sql: str) -> Statement:
    """Raises ValueError for anything but one statement."""
    parameters: list[str] = []

    def rewrite(token: re.Match[str]) -> str:
        if token["name"]:
            # One placeholder for each use, so that PostgreSQL infers each one's type by itself.
            parameters.append(token["name"])
            return f"${len(parameters)}"
        return " " if token["comment"] else "\0" if token["end"] else token[0]

    text = _TOKEN.sub(rewrite, sql).strip("\0 \t\r\n")
    if "\0" in text:
        raise ValueError("write one statement; join several with WITH, or call a function")
    if not text.lstrip("( \t\r\n").lower().startswith(_VERBS):
        raise ValueError(f"a statement starts with one of: {', '.join(_VERBS)}")
    return Statement(text, tuple(parameters))
