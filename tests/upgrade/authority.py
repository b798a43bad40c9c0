"""Budgets stand as they stood, and whatever was refused is still refused."""

import shutil
from decimal import Decimal

import psycopg
import pytest

from tests.support.deployment import problem
from tests.support.programs import program
from tests.support.tool import DROP, Say

POLICY = """
package effects

decision := {"allow": false, "rule": "no_deletes"} if {
	input.request.method == "DELETE"
} else := true if {
	input.request.path == "/careless"
} else := data.gateway.grants.decision
"""
EXHAUSTED = (429, "budget_exhausted")


def used(agent):
    grants = agent.get("/v1/grants")["grants"]
    return {each["action"]: [Decimal(one["used"]) for one in each["budgets"]] for each in grants}


def pay(agent, key, amount, path="api/refunds"):
    return agent.call(path, key, {"amount": amount})


def told(site, agent, words):
    """Whether `check --database` said it of this caller, before `migrate`."""
    lines = site.checked.splitlines()
    return any(line.startswith(f"warning: {agent.name}: ") and words in line for line in lines)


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
    assert problem(pay(agent, "more", 1)) == EXHAUSTED


def promise_what_a_replaced_grant_spent_counts_and_is_returned(site):
    agent, ledger = site.agent("api.**", budgets=["body.amount=100/month"])
    ledger.answers(DROP, Say())
    effect_id = pay(agent, "doubtful", 40).headers["effect-id"]
    site.revoke(agent.grant)
    site.grant(agent, "api.*", budgets=["body.amount=100/month"])
    pay(agent, "paid", 25)
    yield
    assert told(site, agent, f"under {agent.grant}, which has ended, counts")
    assert problem(pay(agent, "over", 36)) == EXHAUSTED
    site.operator.post(
        f"/v1/effects/{effect_id}/resolve", **{"as": "not-executed"}, reason="no", force=True
    )
    assert [pay(agent, key, 75).status_code for key in ("rest", "over")] == [201, 429]


def promise_no_broader_grant_or_old_policy_lifts_a_limit_and_check_says_so(site):
    agent, _ = site.agent("api.*")
    narrow = site.grant(agent, "api.post", max={"body.amount": 100})
    assert pay(agent, "before", 9000, "api/t").status_code == 201
    yield
    assert told(site, agent, f"does not lift the limits of {narrow}")
    for path in ("api/t", "api/careless"):
        assert problem(pay(agent, path, 9000, path)) == (403, "denied")
        assert pay(agent, path, 100, path).status_code == 201


def promise_an_ended_grant_binds_unless_a_later_one_covered_it(site):
    (bound, _), (freed, _) = (site.agent("api.refund", max={"body.amount": 100}) for _ in "ab")
    site.grant(bound, "api.*")
    for agent in (bound, freed):
        site.revoke(agent.grant)
    site.grant(freed, "api.*")
    yield
    assert told(site, bound, f"{bound.grant} (api.refund) has ended, and its limits still bind")
    assert not told(site, freed, "")
    assert [pay(agent, "k", 9000).status_code for agent in (bound, freed)] == [403, 201]


def promise_a_replica_that_was_left_running_cannot_start_a_budget_afresh(site):
    agent, _ = site.agent("api.refund", budgets=["calls=1/month"])
    pay(agent, "k", 1)
    mine = "select name, ends_at from effect_gateway.meters where starts_with(name, %s)"
    [meter] = site.sql(mine, [agent.grant])
    yield
    with pytest.raises(psycopg.errors.CheckViolation):
        site.sql("insert into effect_gateway.meters values (%s, %s, 0)", meter)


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
