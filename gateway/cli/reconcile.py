"""effect-gateway reconcile"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli import common
from gateway.cli.common import AsJson, run, say
from gateway.cli.receipts import Since, Until
from gateway.model.errors import GatewayError

if TYPE_CHECKING:
    from gateway.receipts.reconcile import Reconciliation

app = common.group("")

_MAX_UNMENTIONED = 100_000
_CANNOT_COMPARE = 2  # as diff has it, so that a script can tell trouble from a difference


@app.command()
def reconcile(
    file: Annotated[Path, typer.Argument(help="CSV or JSONL of keys or steps. - is stdin.")],
    caller: Annotated[str | None, typer.Option(help="For rows that name none.")] = None,
    tool: Annotated[
        list[str] | None, typer.Option(help="The record covers only this tool; may repeat.")
    ] = None,
    since: Since = None,
    until: Until = None,
    user: common.User = None,
    every: Annotated[bool, typer.Option("--all", help="List the rows that agree too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare another runtime's record with what happened. Exits with 1 on a difference."""
    from gateway.admin import receipts
    from gateway.model.receipt_filter import period
    from gateway.receipts.reconcile_input import MAX_BYTES
    from gateway.store.reconcile import Scope

    try:
        scope = Scope(caller, tool or (), *period(since, until), user)
        with sys.stdin.buffer if str(file) == "-" else file.open("rb") as opened:
            record = opened.read(MAX_BYTES + 1)
        found = run(lambda access: receipts.compare(access, None, record, scope, _MAX_UNMENTIONED))
    except (GatewayError, OSError) as error:
        say(f"error: {f'{file}: {error.strerror}.' if isinstance(error, OSError) else error}")
        raise typer.Exit(_CANNOT_COMPARE) from None
    if as_json:
        print(found.model_dump_json(indent=2, ensure_ascii=True))
    else:
        _print(found, every)
    raise typer.Exit(1 if found.differences else 0)


def _print(found: Reconciliation, every: bool) -> None:
    rows: list[tuple[object, ...]] = [
        (e.line, e.verdict, e.caller, e.tool, e.key, e.believed, e.state, e.effect_id, e.note)
        for e in found.rows
        if every or e.verdict != "agreed"
    ]
    rows += [
        (None, "unmentioned", e.caller, e.tool, e.key, None, e.state, e.effect_id, None)
        for e in found.unmentioned
    ]
    if rows:
        heads = ("line", "verdict", "caller", "tool", "key", "believed", "state", "effect", "note")
        common.print_table(heads, rows)
    print(", ".join(f"{count:,} {verdict}" for verdict, count in found.counts.items()) + ".")
    if unlisted := found.counts["unmentioned"] - len(found.unmentioned):
        say(f"{unlisted:,} unmentioned effects are not listed. Narrow it with --since or --tool.")
