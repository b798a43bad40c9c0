"""effect-gateway callers"""

from typing import Annotated

import typer

from gateway.cli import common
from gateway.cli.common import AsJson, Reason, Wait, act, run
from gateway.model.call import Role

app = common.group("Who may call, and their tokens.")


@app.command()
def add(
    name: str,
    role: Annotated[Role, typer.Option(case_sensitive=False)] = Role.AGENT,
    reason: Reason = None,
) -> None:
    """Add a caller and print its token, which is shown only now."""
    from gateway.engine import callers

    print(run(lambda office: callers.add(office, act(reason), name, role)).token)


@app.command()
def rotate(name: str, reason: Reason = None) -> None:
    """Print a new token. The old one stops working at once; the caller keeps its keys."""
    from gateway.engine import callers

    print(run(lambda office: callers.rotate(office, act(reason), name)).token)


@app.command()
def revoke(name: str, wait: Wait = False, reason: Reason = None, as_json: AsJson = False) -> None:
    """Revoke a caller for good, and list its effects that are running or in doubt."""
    from gateway.engine import callers

    barrier = run(lambda office: callers.revoke(office, act(reason), name, wait))
    common.report(barrier, f"The caller {name} is revoked.", wait, as_json)


@app.command("list")
def list_callers(as_json: AsJson = False) -> None:
    """List callers."""
    from gateway.engine import callers

    found = run(lambda office: callers.find(office, None))
    if as_json:
        common.print_json(found)
        return
    rows = [(each.name, each.role, each.created_at, each.revoked_at) for each in found]
    common.print_table(("name", "role", "added", "revoked"), rows)
