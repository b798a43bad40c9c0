"""Once a run is closed or stopped, nothing that it asked for is left waiting to happen."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.runs.test_steps import claim, steps
from tests.support.deployment import history, problem
from tests.support.tool import DROP, Say
from tests.support.waiting import until

LARGE = {"amount": 700}


@pytest.fixture
def agent(site, ledger):
    return site.caller(ledger, approve_over={"body.amount": 100})


def step(agent, marks, path="api/pay", body=LARGE, name="1"):
    return agent.call(path, None, body, headers=marks | {"Effect-Step": name}).headers["effect-id"]


def end(agent, marks, ending="interrupted"):
    run_id = marks["Effect-Run"]
    agent.post("/v1/runs/end", id=run_id, worker=marks["Effect-Worker"], ending=ending)
    return agent.get(f"/v1/runs/{run_id}")["effect_id"]


def act(site, effect_id, verb, **body):
    return site.operator.request("POST", f"/v1/effects/{effect_id}/{verb}", json=body)


def close(site, run):
    return act(site, run, "resolve", **{"as": "succeeded", "reason": "given up"})


def let_recovery_restart_later(site, effect_id):
    site.sql(
        "update effect_gateway.effects set due_at = now() + '1 hour' where id = %s", [effect_id]
    )


def test_closing_cancels_every_step_that_could_still_happen(site, agent, ledger):
    marks = claim(agent)
    ledger.answers(Say(), Say(429))
    step(agent, marks, body={"amount": 1})
    pending, approved = (step(agent, marks, name=name) for name in "23")
    let_recovery_restart_later(site, step(agent, marks, body={"amount": 1}, name="4"))
    run = end(agent, marks)
    site.operator.post("/v1/tools/api/pause")  # so that it does not start meanwhile
    try:
        act(site, approved, "approve").raise_for_status()
        site.cli("effects", "resolve", run, "--as", "succeeded", "--reason", "given up")
    finally:
        site.operator.post("/v1/tools/api/resume")

    assert [state for _, state in steps(agent)] == ["succeeded"] + ["cancelled"] * 3
    assert problem(act(site, pending, "approve")) == (409, "conflict")
    last = agent.get(f"/v1/effects/{approved}")["receipts"][-1]
    assert (last["type"], last["grounds"], last["reason"]) == ("cancelled", "run_ended", "given up")
    assert len(ledger) == 2


def test_closing_is_refused_while_a_step_is_running_or_in_doubt(site, agent, ledger):
    marks = claim(agent)
    pending, gate = step(agent, marks), ledger.holds(DROP)
    call = agent.begin("api/pay", None, {"amount": 1}, headers=marks | {"Effect-Step": "2"})
    ledger.wait_for(1)
    run = end(agent, marks)
    assert "is running" in close(site, run).json()["detail"]
    gate.open()
    doubtful = call.result().headers["effect-id"]
    assert f"{doubtful}) is in_doubt" in close(site, run).json()["detail"]
    assert agent.get("/v1/runs/r")["state"] == "in_doubt"
    assert history(agent.get(f"/v1/effects/{pending}")) == ["pending"]

    close(site, doubtful).raise_for_status()
    act(site, run, "resolve", reason="left", **{"as": "not-executed"}).raise_for_status()
    assert close(site, run).json()["state"] == "succeeded"
    assert steps(agent) == [("1", "cancelled"), ("2", "succeeded")]


def test_a_harmless_step_is_no_obstacle_and_is_not_sent_again(site, ledger):
    agent, gate = site.caller(ledger), ledger.gate(Say(500))
    ledger.answers_reads(gate)
    marks = claim(agent)
    call = agent.begin("api/price", None, method="GET", headers=marks)
    until(lambda: ledger.reads)
    close(site, end(agent, marks)).raise_for_status()
    gate.open()
    call.result()
    (read,) = agent.get("/v1/runs/r")["steps"]
    assert (read["effect"]["recovering"], read["effect"]["attempt"]) == (False, 1)


def test_a_step_that_another_run_waits_for_is_not_taken_from_it(site, agent, ledger):
    first, second = claim(agent, "first"), claim(agent, "second")
    (shared,) = {step(agent, marks, "api/orders/7/emails") for marks in (first, second)}
    run = end(agent, first)
    assert "has asked for it too" in close(site, run).json()["detail"]
    end(agent, second, "failed")
    assert agent.get(f"/v1/effects/{shared}")["state"] == "pending"
    close(site, run).raise_for_status()
    assert agent.get(f"/v1/effects/{shared}")["state"] == "cancelled"


def test_a_step_that_starts_while_the_run_is_being_closed_keeps_it_open(site, agent, ledger):
    marks = claim(agent)
    pending, run = step(agent, marks), end(agent, marks)
    blocked = "select from pg_stat_activity where wait_event = 'transactionid' and datname = %s"
    with ThreadPoolExecutor() as threads, site.connect() as rival:
        # As an admission leaves it. The closing has read the step as pending before this commits.
        rival.execute(
            "update effect_gateway.effects set state = 'in_doubt', doubt = true, due_at = null, "
            "revision = revision + 1 where id = %s",
            [pending],
        )

        def close_until_answered():
            return until(lambda: (told := close(site, run)).status_code != 503 and told)

        closing = threads.submit(close_until_answered)
        until(lambda: site.sql(blocked, [rival.info.dbname]))
        rival.commit()
        assert problem(closing.result()) == (409, "conflict")
    assert agent.get("/v1/runs/r")["state"] == "in_doubt"


def test_a_run_that_fails_releases_its_waiting_steps_until_it_is_reopened(site, agent, ledger):
    marks = claim(agent)
    pending = step(agent, marks)
    run = end(agent, marks, "failed")
    assert problem(act(site, pending, "approve")) == (409, "conflict")
    assert (steps(agent), len(ledger)) == ([("1", "released")], 0)

    act(site, run, "reopen").raise_for_status()
    assert step(agent, claim(agent)) == pending
    act(site, pending, "approve").raise_for_status()
    ledger.wait_for(1)


def test_a_run_does_not_succeed_while_recovery_would_start_a_step_again(site, agent, ledger):
    marks = claim(agent)
    ledger.answers(Say(429))
    let_recovery_restart_later(site, step(agent, marks, body={"amount": 1}))
    ending = {"id": "r", "worker": marks["Effect-Worker"], "ending": "succeeded"}
    assert problem(agent.request("POST", "/v1/runs/end", json=ending)) == (409, "conflict")
    refused = agent.request("POST", "/v1/effects/cancel", json={"tool": "_run", "key": "r"})
    assert "effects resolve" in refused.json()["detail"]
