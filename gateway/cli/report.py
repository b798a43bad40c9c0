"""effect-gateway report"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli import common
from gateway.cli.common import AsJson, run
from gateway.cli.receipts import Since, Until
from gateway.model.errors import GatewayError

if TYPE_CHECKING:
    from gateway.admin.report.views import Report

app = typer.Typer()

_NOTHING = 'No call was observed. Set mode = "observe" on a tool, and send it calls.'


@app.command()
def report(
    tool: str | None = None,
    caller: str | None = None,
    since: Since = None,
    until: Until = None,
    keys: Annotated[bool, typer.Option("--keys", help="Print a draft of operations.")] = False,
    grants: Annotated[bool, typer.Option("--grants", help="Print a draft for `apply`.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what enforcing would have done with the calls that were observed."""
    from gateway.admin.report import reporting
    from gateway.model.receipt_filter import ReceiptFilter

    if keys + grants + as_json > 1:
        raise GatewayError("Give one of --keys, --grants and --json.")
    where = ReceiptFilter.parse(caller=caller, tool=tool, since=since, until=until)
    found = run(lambda access: reporting.report(access, None, where))
    if not found.calls:
        common.say(_NOTHING)
    if as_json:
        common.print_json(found)
    elif keys or grants:
        print(found.keys if keys else found.grants, end="")
    elif found.calls:
        _print(found)


def _print(found: Report) -> None:
    heads = ("caller", "action", "would", "rule", "calls", "no key", "in doubt", "latest effect")
    common.print_table(heads, [[value for _, value in each] for each in found.calls])
    print("\nDuplicates that reached the tool:" if found.duplicates else "\nNo duplicates.")
    if found.duplicates:
        rows = [
            (
                e.caller,
                e.action,
                "key" if e.same_key else "request",
                e.calls,
                e.effect_id,
                e.repeats,
            )
            for e in found.duplicates
        ]
        common.print_table(("caller", "action", "same", "repeats", "latest effect", "of"), rows)
    common.say("\nFor drafts of keys and grants, add --keys or --grants.")
