"""effect-gateway runs"""

from typing import Annotated

import typer

from gateway.cli import common
from gateway.cli.common import AsJson, Before, InState, Limit, plain, run

app = common.group("Look runs up, with their steps.")


@app.command("list")
def list_runs(
    state: InState = None,
    caller: str | None = None,
    user: common.User = None,
    before: Before = None,
    limit: Limit = 100,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    from gateway.admin import runs
    from gateway.store.search import Filter

    where = Filter(caller, state=state, before=before, user=user)
    page = run(lambda access: runs.find(access, None, where, limit))
    if as_json:
        common.print_json(page.runs)
    else:
        rows = [
            (e.effect_id, e.state, e.undone, e.caller, e.function, e.attempt, e.updated_at, e.id)
            for e in page.runs
        ]
        heads = ("effect", "state", "undone", "caller", "function", "attempt", "updated", "id")
        common.print_table(heads, rows)
    if page.next is not None:
        common.say(f"There are more: add --before {page.next}")


@app.command()
def show(
    run_id: Annotated[str, typer.Argument(metavar="ID", help="The run's, or its effect's.")],
    caller: Annotated[str | None, typer.Option(help="Where several have used this id.")] = None,
    user: common.User = None,
    after: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="The next page.")] = 0,
    limit: Limit = 1000,
    as_json: AsJson = False,
) -> None:
    """Show a run with its input, its result or latest error, and its steps in order."""
    from gateway.admin import runs

    found = run(lambda access: runs.show(access, None, run_id, caller, after, limit, user))
    if as_json:
        common.print_json(found)
        return
    for name, value in found:
        if value and value != "null" and name not in ("steps", "next"):
            print(f"{name:<12}{plain(value)}")
    print()
    rows = [
        (
            each.step,
            "noted" if each.noted else each.effect and each.effect.state,
            each.effect and each.effect.action,
            each.effect and each.effect.attempt,
            each.effect and each.effect.id,
        )
        for each in found.steps
    ]
    common.print_table(("step", "state", "action", "attempt", "effect"), rows)
    if found.next is not None:
        common.say(f"There are more: add --after {found.next}")
