"""effect-gateway apply"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli import common
from gateway.cli.common import AsJson, Reason, Wait, actor, run
from gateway.model.errors import GatewayError

if TYPE_CHECKING:
    from gateway.admin.apply.views import Applied, ChangeView

app = common.group("")

_DIFFERS = 3  # 1 is an error, and 2 a wrong option
# As in a diff, so that a pull request can colour them.
_SIGNS = {"added": "+", "linked": "+", "changed": "!", "revoked": "-", "unlinked": "-"}


@app.command()
def apply(
    file: Annotated[Path, typer.Argument(help="TOML, as `callers list --toml` prints it.")],
    plan: Annotated[bool, typer.Option("--plan", help="Only show what would change.")] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Also revoke the callers and grants that FILE lacks.")
    ] = False,
    exit_code: Annotated[
        bool, typer.Option("--exit-code", help=f"Exit with {_DIFFERS} if there are changes.")
    ] = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: AsJson = False,
) -> None:
    """Make callers and grants match a file, and print the tokens of new callers."""
    from gateway.admin.apply import applying

    try:
        content = file.read_bytes()
    except OSError as error:
        raise GatewayError(f"{file}: {error.strerror}.") from None
    done = run(
        lambda access: applying.apply(
            access, actor(reason), str(file), content, only_plan=plan, prune=prune, wait=wait
        )
    )
    if as_json:
        common.print_json(done)
    elif plan:
        print("\n".join(line and common.plain(line) for line in _lines(done, "to make")))
    else:
        for new in done.tokens:
            print(new.caller, new.token)
        common.say("\n".join(_lines(done, "made")))
    if wait and (done.running or done.in_doubt):
        raise typer.Exit(1)
    if exit_code and done.differs:
        raise typer.Exit(_DIFFERS)


def _lines(done: Applied, tense: str) -> Iterator[str]:
    for change in done.changes:
        yield f"{_SIGNS[change.type.rpartition('_')[2]]} {_line(change)}"
    if done.kept:
        yield "Not in the file, and still in force. --prune would end these:"
    yield from (f"  {_line(change)}" for change in done.kept)
    yield from (f"warning: {warning}" for warning in done.warnings)
    count = len(done.changes)
    yield f"{count or 'No'} change{'s' * (count != 1)} {tense}."
    if done.tokens:
        yield "The new callers' tokens are shown only now."
    for effect in (*done.running, *done.in_doubt):
        yield f"Admitted earlier: {effect.id} of {effect.caller}, {effect.action}, {effect.state}"


def _line(change: ChangeView) -> str:
    where = ", ".join(
        filter(None, (change.grant_id, f"line {change.line}" if change.line else None))
    )
    return f"{change.caller}: {change.text}" + (f" ({where})" if where else "")
