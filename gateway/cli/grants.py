"""effect-gateway grants"""

from typing import Annotated

import typer

from gateway.cli import common
from gateway.cli.common import AsJson, Id, Reason, Wait, actor, run

app = common.group("What each caller may do.")


@app.command()
def add(
    caller: str,
    action: Annotated[str, typer.Argument(help="tool.operation; * matches anything. Quote it.")],
    maxima: Annotated[
        list[str] | None, typer.Option("--max", metavar="FIELD=N", help="Deny calls over this.")
    ] = None,
    approve_over: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=N", help="Calls over this wait for approval.")
    ] = None,
    budget: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=N/PERIOD", help="Such as body.amount=500/day or calls=60/hour."
        ),
    ] = None,
    expires: Annotated[str | None, typer.Option(help="A duration such as 1h, or a time.")] = None,
    approvers: Annotated[
        str | None, typer.Option(metavar="GROUP", help="Only this group approves its calls.")
    ] = None,
    approvals: Annotated[int, typer.Option(help="How many different people must approve.")] = 1,
    reason: Reason = None,
) -> None:
    """Add a grant and print its id."""
    from gateway.admin import grants
    from gateway.model.grant_text import assignment

    grant = run(
        lambda access: grants.add(
            access,
            actor(reason),
            caller,
            action,
            maxima=map(assignment, maxima or ()),
            approve_over=map(assignment, approve_over or ()),
            budgets=map(assignment, budget or ()),
            expires=expires,
            approvers=approvers,
            approvals=approvals,
        )
    )
    for warning in grant.warnings:
        common.say(f"warning: {warning}")
    print(grant.id)


@app.command()
def revoke(
    grant_id: Id, wait: Wait = False, reason: Reason = None, as_json: AsJson = False
) -> None:
    """Revoke a grant, and list the effects under it that are running or in doubt."""
    from gateway.admin import grants

    done = run(lambda access: grants.revoke(access, actor(reason), grant_id.strip(), wait))
    for warning in done.warnings:
        common.say(f"warning: {warning}")
    common.report(done, f"The grant {grant_id} is revoked.", wait, as_json)


@app.command("list")
def list_grants(caller: str | None = None, as_json: AsJson = False) -> None:
    """List grants, with the use of their budgets."""
    from gateway.admin import grants

    found = run(lambda access: grants.find(access, None, caller))
    if as_json:
        common.print_json(found)
        return
    rows = []
    for grant in found:
        limits = [f"max {name}={limit:f}" for name, limit in grant.max.items()]
        limits += [f"approve over {name}={limit:f}" for name, limit in grant.approve_over.items()]
        limits += [f"approvers {grant.approvers}"] * (grant.approvers is not None)
        limits += [f"{grant.approvals} approvals"] * (grant.approvals > 1)
        limits += [
            f"budget {each.field}={each.limit:f}/{each.window}"
            + ("/user" if each.by_user else f" ({each.used:f} used)")
            for each in grant.budgets
        ]
        limits += [f"{name} unreadable" for name in grant.unreadable]
        state = "live" if grant.live else "revoked" if grant.revoked_at else "expired"
        if grant.still_binds:
            state += ", still binds"
        rows.append(
            (grant.id, grant.caller, grant.action, state, grant.expires_at, ", ".join(limits))
        )
    common.print_table(("id", "caller", "action", "state", "expires", "limits"), rows)
    if any(grant.still_binds for grant in found):
        common.say(
            "A grant that still binds allows nothing. Its limits hold for what a broader grant or "
            "the policy allows, until you add a grant that covers its actions."
        )
