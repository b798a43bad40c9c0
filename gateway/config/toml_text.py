"""Writing TOML in which other people's text stays text."""

import json
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field

_WIDTH = 100
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")

Value = str | int | float | list[str] | Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Hint:
    """Settings that are written as comments, below what they would do."""

    why: str
    settings: Mapping[str, Value] = field(default_factory=dict)

    @property
    def lines(self) -> list[str]:
        return [*comment(self.why), *(f"# {setting(*each)}" for each in self.settings.items())]


def setting(key: str, value: Value) -> str:
    """`${NAME}` is written as it is, so a value from a description must not hold one."""
    return f"{_key(key)} = {_value(value)}"


def table(*keys: str) -> str:
    return f"[{'.'.join(map(_key, keys))}]"


def _key(key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else _value(key)


def _value(value: Value) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(setting(*each) for each in value.items())} }}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_line(text: str, length: int = _WIDTH) -> str:
    printable = "".join(each if each.isprintable() else " " for each in text)
    line = " ".join(printable.split())
    return line if len(line) <= length else f"{line[: length - 3]}..."


def comment(text: str) -> list[str]:
    """Two signs tell prose from a setting that is commented out."""
    lines = textwrap.wrap(one_line(text, 1000), _WIDTH - 3, break_on_hyphens=False)
    return [f"## {line}" for line in lines]
