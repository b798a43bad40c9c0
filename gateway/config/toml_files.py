"""Reading a file of settings, and wording its faults. For gateway.toml, profiles and `apply`."""

import io
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic_core import ErrorDetails

from gateway.config.values import InvalidSetting

_WORDING = {
    "missing": "this key is required",
    "tuple_type": "write a list, in [brackets]",
    "dict_type": "write a table",
    "model_type": "write a table",
}


class Unreadable(Exception):
    pass


def read(path: Path) -> dict[str, Any]:
    """Where there is no such file, the caller knows best what to advise."""
    try:
        return parse(str(path), decode(str(path), path.read_bytes()))
    except (FileNotFoundError, IsADirectoryError):
        raise
    except OSError as error:
        raise Unreadable(f"{path}: {error.strerror}.") from None


def decode(name: str, content: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise Unreadable(f"{name} is not UTF-8. Save it again as UTF-8.") from None


def parse(name: str, text: str, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    try:
        return tomllib.loads(text, parse_float=parse_float)
    except tomllib.TOMLDecodeError as error:
        last = len(text.rstrip().split("\n"))
        cause = str(error).replace("end of document", f"line {last}, where the file ends")
        raise Unreadable(f"{name} is not valid TOML: {cause}. {_advice(text, cause)}") from None
    except (ValueError, RecursionError):
        raise Unreadable(f"{name} has too long a number, or nests too deeply.") from None


def _advice(text: str, cause: str) -> str:
    """It never quotes the line, which may hold a secret."""
    place = re.search(r"at line (\d+)", cause)
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if line.lstrip().startswith("```"):
        return "That line is a Markdown code fence: delete it, and its pair."
    if "\N{NO-BREAK SPACE}" in line:
        return "That line holds a no-break space: type an ordinary one in its place."
    return "Text goes in straight quotes, and a path with backslashes in 'single' ones."


def key_of(details: ErrorDetails) -> list[str]:
    return [str(step) for step in details["loc"] if step != "[key]"]


def fault(key: list[str], details: ErrorDetails) -> str:
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, InvalidSetting):
        key = [*key, *cause.key]
    fix = str(cause) if cause else _WORDING.get(details["type"], details["msg"])
    return f"{'.'.join(key)}: {fix}"
