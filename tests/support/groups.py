"""Approvers in groups, and grants that name them."""

import json


def set_groups(deployment, caller, *groups):
    query = "update effect_gateway.callers set groups = %s where name = %s"
    deployment.sql(query, [json.dumps(groups), caller.name])


def grant(deployment, caller, action="*", approvers=None, approvals=1, **terms):
    grant_id = deployment.grant(caller, action, **terms)
    query = "update effect_gateway.grants set approvers = %s, approvals = %s where id = %s"
    deployment.sql(query, [approvers, approvals, grant_id])
    return grant_id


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
