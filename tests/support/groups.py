"""Approvers in groups, and grants that name them."""


def set_groups(deployment, caller, *groups):
    deployment.operator.post(f"/v1/callers/{caller.name}/groups", groups=groups)


def grant(deployment, caller, action="*", approvers=None, approvals=1, **terms):
    return deployment.grant(caller, action, approvers=approvers, approvals=approvals, **terms)


def member(deployment, *groups, role="approver"):
    caller = deployment.caller(action=None, role=role)
    set_groups(deployment, caller, *groups)
    return caller


def supervised(deployment, ledger=None, approvers="finance", approvals=1, action="*"):
    """An agent whose amounts over 100 need these approvals."""
    agent = deployment.caller(ledger, action=None)
    over = {"body.amount": 100}
    agent.grant = grant(deployment, agent, action, approvers, approvals, approve_over=over)
    return agent
