"""What one caller can make the gateway store without a grant's say is bounded."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from gateway.model import receipts
from gateway.model.refusal_window import SHARE, Window
from tests.support.deployment import problem
from tests.support.logs import log_of
from tests.support.waiting import until

TOOLS = """
[limits]
max_stored_bytes = {limit}
[runs]
retention_days = {days}
[tools.api]
url = "{url}"
"""


def refusals(deployment, agent):
    found = "select facts from effect_gateway.receipts where caller = %s and type = any(%s)"
    rows = deployment.sql(found + " order by id", [agent.name, ["denied", "payload_mismatch"]])
    return [facts for (facts,) in rows]


def accounted_for(deployment, agent, total):
    def counted():
        found = refusals(deployment, agent)
        return sum(each.get("count", 1) for each in found) == total and found

    return until(counted)


def claim(agent, run_id, size=0, worker=None):
    body = {"id": run_id, "worker": worker or str(uuid.uuid4()), "function": "f"}
    return agent.request("POST", "/v1/runs/claim", json=body | {"input": json.dumps("x" * size)})


def test_a_flood_of_refusals_is_a_few_receipts_that_count_it_all(deploy, tool, ledger):
    deployment = deploy(TOOLS.format(url=tool.url, limit=10**9, days=1))
    equal, varied, quiet = (deployment.caller(action=None) for _ in range(3))
    mistaken = deployment.caller(ledger)
    mistaken.call("api/pay", json=0)

    def refused(number):
        return [
            equal.call("api/pay").status_code,
            varied.call("api/pay", f"k{number}").status_code,
            mistaken.call("api/pay", json=number).status_code,
        ]

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(refused, range(1, 101))) == [[403, 403, 422]] * 100
    quiet.call("api/pay")
    assert [each.get("count") for each in refusals(deployment, quiet)] == [None]
    # The counts are in the database, so another replica writes them.
    deployment.replicas.pop().kill()
    deployment.start()

    # A slow machine may need a few windows for the flood.
    for caller, most in ((equal, 2), (mistaken, 2), (varied, SHARE + 1)):
        found = accounted_for(deployment, caller, 100)
        assert len(found) <= 4 * most and "count" not in found[0]
        assert {each["action"] for each in found} == {"api.post"}
    assert any("count" in each and "key_digest" in each for each in refusals(deployment, equal))
    assert log_of(deployment).verified()


def test_a_window_is_bounded_whatever_actions_a_caller_makes_up():
    now, window = datetime(2020, 1, 1, tzinfo=UTC), Window()
    made = [
        receipts.receipt(receipts.Type.DENIED, now, "bot", "mcp", action=f"mcp.t{number}")
        for number in range(1000)
    ]
    assert sum(map(window.admits, made)) == SHARE
    counts = [each.facts["count"] for each in window.receipts(now)]
    assert len(counts) == 2 * SHARE + 1 and sum(counts) == 1000 - SHARE
    assert window.following().seconds == 2 * window.seconds and Window().following() is None


def test_a_caller_with_no_grant_stores_little(gateway):
    agent = gateway.caller(action=None)
    statuses = [claim(agent, f"r{number}", 240_000).status_code for number in range(20)]
    assert statuses == [200] * 17 + [413] * 3
    assert "give it a grant" in claim(agent, "more", 240_000).text
    gateway.grant(agent)
    assert claim(agent, "more", 240_000).status_code == 200


def test_a_full_share_refuses_new_runs_and_lets_begun_ones_end(deploy, tool):
    deployment = deploy(TOOLS.format(url=tool.url, limit=100_000, days=0.00001))
    agent, other, worker = deployment.caller(), deployment.caller(), str(uuid.uuid4())
    assert claim(agent, "first", 90_000, worker).status_code == 200
    refused = claim(agent, "second", 20_000)
    assert problem(refused) == (413, "too_large") and "max_stored_bytes" in refused.text
    assert claim(other, "second", 20_000).status_code == 200

    run = {"id": "first", "worker": worker}
    notes = [
        agent.request(
            "POST", "/v1/runs/note", json=run | {"step": step, "note": f'"{"x" * 60_000}"'}
        )
        for step in "12"
    ]
    assert [each.status_code for each in notes] == [200, 413]
    agent.post("/v1/runs/end", **run, ending="succeeded", result="1")
    until(lambda: claim(agent, "second", 90_000).status_code == 200)


@pytest.mark.parametrize("by_operator", [False, True])
def test_keys_that_a_caller_cancels_unused_count_too(deploy, tool, by_operator):
    deployment = deploy(TOOLS.format(url=tool.url, limit=3 * 1024, days=1))
    agent = deployment.caller(action=None)

    def cancel(key):
        body = {"tool": "api", "key": key, "caller": agent.name}
        who = deployment.operator if by_operator else agent
        return who.request("POST", "/v1/effects/cancel", json=body).status_code

    assert list(map(cancel, "abcda")) == [200, 200, 200, 200 if by_operator else 413, 200]
