"""Budgets stand as they stood, and whatever was refused is still refused."""

import shutil
from decimal import Decimal

from tests.support.deployment import problem
from tests.support.programs import program
from tests.support.tool import DROP, Say

POLICY = """
package effects

decision := {"allow": false, "rule": "no_deletes"} if {
	input.request.method == "DELETE"
} else := data.gateway.grants.decision
"""
EXHAUSTED = (429, "budget_exhausted")


def used(agent):
    grants = agent.get("/v1/grants")["grants"]
    return {each["action"]: [Decimal(one["used"]) for one in each["budgets"]] for each in grants}


def pay(agent, key, amount, path="api/refunds"):
    return agent.call(path, key, {"amount": amount})


def promise_the_active_policy_still_decides(site):
    """It comes first, so that the other promises are kept under a policy built by that release."""
    agent, ledger = site.agent()
    if shutil.which("opa"):
        site.operator.post("/v1/policy/activate", files={"policy.rego": POLICY})
    yield
    program("opa")
    assert agent.call("api/t", method="DELETE").json()["rule"] == "no_deletes"
    assert (agent.call("api/t").status_code, len(ledger)) == (201, 1)


def promise_a_budget_has_what_it_had_left(site):
    agent, ledger = site.agent("api.refund", budgets=["body.amount=100/month", "calls=9/month"])
    ledger.answers(Say(402), Say())
    for key, amount in (("failed", 20), ("a", 60), ("b", 10.5)):
        pay(agent, key, amount)
    assert used(agent) == {"api.refund": [70.5, 2]}
    yield
    assert used(agent) == {"api.refund": [70.5, 2]}
    assert problem(pay(agent, "over", 29.51)) == EXHAUSTED
    assert pay(agent, "rest", 29.5).status_code == 201
    assert used(agent) == {"api.refund": [100, 3]}


def promise_a_reservation_is_returned_to_its_own_budget(site):
    agent, ledger = site.agent("api.refund", budgets=["body.amount=100/month"])
    site.grant(agent, "patient.*", budgets=["body.amount=100/month"])
    ledger.answers(DROP, Say())
    effect_id = pay(agent, "doubtful", 40).headers["effect-id"]
    pay(agent, "paid", 25)
    pay(agent, "elsewhere", 50, "patient/t")
    yield
    assert used(agent) == {"api.refund": [65], "patient.*": [50]}
    site.operator.post(
        f"/v1/effects/{effect_id}/resolve", **{"as": "not-executed"}, reason="no", force=True
    )
    assert used(agent) == {"api.refund": [25], "patient.*": [50]}
    assert problem(pay(agent, "over", 76)) == EXHAUSTED
    assert pay(agent, "rest", 75).status_code == 201


def promise_two_grants_of_one_pattern_keep_all_their_spending(site):
    agent, _ = site.agent("api.refund", budgets=["body.amount=100/month"])
    site.grant(agent, "api.refund", budgets=["body.amount=200/month"])
    assert [pay(agent, str(amount), amount).status_code for amount in (70, 60)] == [201, 201]
    yield
    assert problem(pay(agent, "over", 141)) == EXHAUSTED
    assert pay(agent, "rest", 70).status_code == 201


def promise_limits_and_revocations_hold(site):
    limited, ledger = site.agent("api.refund", max={"body.amount": 10})
    ended, revoked = site.caller(ledger), site.caller(ledger)
    site.revoke(ended.grant)
    site.operator.post(f"/v1/callers/{revoked.name}/revoke")
    yield
    assert problem(pay(limited, "k", 11)) == (403, "denied")
    assert problem(pay(ended, "k", 1)) == (403, "denied")
    assert problem(pay(revoked, "k", 1)) == (401, "unauthenticated")
    assert (pay(limited, "k", 10).status_code, len(ledger)) == (201, 1)
