"""effect-gateway users"""

from typing import Annotated

import typer

from gateway.cli import common
from gateway.cli.common import AsJson, Reason, Wait, actor, run

app = common.group("The people that agents act for.")

_User = Annotated[str, typer.Argument(help="The `sub` of their tokens, or their id.")]


@app.command()
def revoke(user: _User, wait: Wait = False, reason: Reason = None, as_json: AsJson = False) -> None:
    """Let no agent act for a user, and list their effects that are running or in doubt."""
    from gateway.admin import users

    done = run(lambda access: users.revoke(access, actor(reason), user, wait))
    for warning in done.warnings:
        common.say(f"warning: {warning}")
    common.report(done, f"The access of {user} is revoked.", wait, as_json)


@app.command()
def reinstate(user: _User, reason: Reason = None) -> None:
    """Let agents act for a user again. What the revocation stopped goes on only at a retry."""
    from gateway.admin import users

    run(lambda access: users.reinstate(access, actor(reason), user))
    common.say(f"Agents may act for {user} again.")


@app.command("list")
def list_users(as_json: AsJson = False) -> None:
    """List the revoked users."""
    from gateway.admin import users

    found = run(lambda access: users.revoked(access, None))
    if as_json:
        common.print_json(found)
        return
    rows = [(each.id, each.name, each.issuer, each.revoked_at) for each in found]
    common.print_table(("id", "name", "issuer", "revoked"), rows)
