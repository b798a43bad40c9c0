"""What the demo prints."""

import textwrap

from rich.console import Console
from rich.text import Text

from gateway.model.errors import GatewayError

_WIDTH = 100
_INDENT = "   "

_console = Console(soft_wrap=True)


def title(text: str) -> None:
    _console.print(Text(f"\n{text}", "bold"))


def say(text: str) -> None:
    _console.print(Text(_filled(text, _INDENT)))


def action(text: str) -> None:
    """A request or a command."""
    _console.print(Text(_INDENT + text, "cyan"))


def result(text: str) -> None:
    """What came of it."""
    for line in text.splitlines():
        _console.print(Text(_filled(line, _INDENT + "  "), "dim"))


def table(text: str) -> None:
    """A result whose columns wrapping would break."""
    _console.print(Text(textwrap.indent(text.rstrip(), _INDENT + "  "), "dim"))


def copyable(label: str, value: str) -> None:
    """Something to copy, which is never wrapped."""
    _console.print(Text.assemble(f"{_INDENT}{label:<9}", (value, "bold")))


def check(holds: bool, claim: str) -> None:
    """State a claim, or end the demo if it is false."""
    if not holds:
        raise GatewayError(f"The demo expected this, and it is not so: {claim}")
    _console.print(Text.assemble(_INDENT, ("ok ", "bold green"), claim))


def _filled(text: str, indent: str) -> str:
    width = max(min(_console.width, _WIDTH), 40)
    return textwrap.fill(
        text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
