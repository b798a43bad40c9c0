"""Replicas are killed, frozen and drained."""

import signal

import pytest

from gateway.store.postgres.database import AUTHORITY_LOCK
from tests.conftest import PAYMENTS
from tests.support.deployment import history, problem, replayed
from tests.support.tool import Say
from tests.support.waiting import until

TOOLS = """
[tools.api]
url = "{url}"
settle_seconds = 0

[tools.brief]
url = "{url}"
timeout_seconds = 3

[tools.resend]
url = "{url}"
recovery = "resend"
dedup_window_seconds = 3600

[tools.model]
url = "{url}"
recovery = "repeat"

[tools.ledger]
kind = "sql"
[tools.ledger.operations.pay]
match = "POST /payments"
sql = "insert into payments (account, amount) values (:account, 1) returning id"
"""


@pytest.fixture
def pair(deploy, tool):
    deployment = deploy(TOOLS.format(url=tool.url), replicas=2, lease_seconds=2)
    deployment.sql(PAYMENTS)
    return deployment


def blocked_statements(deployment):
    query = (
        "select count(*) from pg_stat_activity "
        "where wait_event = 'relation' and datname = current_database()"
    )
    return deployment.sql(query)[0][0]


def test_a_survivor_finishes_a_killed_replicas_effects_with_no_retry(pair, ledger):
    survivor, victim = pair.replicas
    agent = pair.caller(ledger)
    gate = ledger.gate()
    ledger.answers(gate, gate, Say())
    with pair.connect() as blocker:
        blocker.execute("lock table payments")
        agent.begin("api/t", "plain", via=victim)
        agent.begin("resend/t", "resent", via=victim)
        agent.begin("ledger/payments", "sql", {"account": "a"}, via=victim)
        ledger.wait_for(2)
        until(lambda: blocked_statements(pair))
        victim.kill()

    assert agent.wait_for("in_doubt", "plain")["grounds"] == "owner_dead"
    assert problem(agent.call("api/t", "plain")) == (502, "outcome_unknown")
    assert history(agent.wait_for("succeeded", "resent")) == [
        "admitted",
        "in_doubt",
        "admitted",
        "succeeded",
    ]
    assert history(agent.wait_for("succeeded", "sql")) == [
        "admitted",
        "released",
        "admitted",
        "succeeded",
    ]
    assert pair.sql("select count(*) from payments") == [(1,)]
    assert (len(ledger), len({seen.headers["idempotency-key"] for seen in ledger.effects})) == (
        3,
        2,
    )
    assert pair.sql("select count(*) from effect_gateway.receipts where type = 'owner_dead'") == [
        (1,)
    ]
    assert survivor.ready()


def test_a_lone_gateway_that_died_with_a_claim_never_answers_409_for_good(deploy, tool, ledger):
    deployment = deploy(TOOLS.format(url=tool.url), database_url=None, lease_seconds=1)
    agent = deployment.caller(ledger)
    ledger.holds()
    agent.begin("api/t")
    ledger.wait_for(1)
    deployment.replicas[0].kill()
    deployment.replicas[0].start()
    assert problem(agent.call("api/t")) == (502, "outcome_unknown")
    assert len(ledger) == 1


def test_an_owner_frozen_past_its_lease_overwrites_nothing_and_its_answers_are_kept(pair, ledger):
    _, sleeper = pair.replicas
    agent = pair.caller(ledger)
    gate = ledger.gate(Say(201, {"attempt": "first"}))
    keys = ["untouched", "released", "rerun", "cancelled"]
    ledger.answers(*[gate] * len(keys), Say(201, {"attempt": "second"}))
    calls = [agent.begin("api/t", key, via=sleeper) for key in keys]
    ledger.wait_for(len(keys))
    sleeper.signal(signal.SIGSTOP)
    for key in keys[1:]:
        effect = agent.wait_for("in_doubt", key)
        finding = {"as": "not-executed", "reason": "a guess", "force": True}
        pair.operator.post(f"/v1/effects/{effect['id']}/resolve", **finding)
    agent.call("api/t", "rerun")
    agent.post("/v1/effects/cancel", tool="api", key="cancelled")
    gate.open()
    sleeper.signal(signal.SIGCONT)

    assert [call.result().json() for call in calls] == [{"attempt": "first"}] * len(keys)
    ended = {key: (agent.effect(key)["state"], agent.effect(key)["conflict"]) for key in keys}
    assert ended == {
        "untouched": ("succeeded", False),
        "released": ("succeeded", False),
        "rerun": ("succeeded", True),
        "cancelled": ("cancelled", True),
    }
    assert agent.call("api/t", "untouched").json() == {"attempt": "first"}
    assert agent.call("api/t", "rerun").json() == {"attempt": "second"}
    assert history(agent.effect("rerun"))[-1] == "conflict"
    assert len(ledger) == len(keys) + 1

    waiting = pair.operator.get("/v1/effects", conflict=True)["effects"]
    assert sorted(each["key"] for each in waiting) == ["cancelled", "rerun"]
    pair.operator.post(
        f"/v1/effects/{waiting[0]['id']}/resolve", **{"as": "succeeded"}, reason="undone"
    )
    assert len(pair.operator.get("/v1/effects", conflict=True)["effects"]) == 1
    until(lambda: agent.call("api/t", "after", via=sleeper).status_code == 201)
    assert "rejoins" in sleeper.log


def test_a_repeatable_call_has_one_answer_though_its_frozen_owner_got_another(pair, ledger):
    _, sleeper = pair.replicas
    agent, gate = pair.caller(ledger), ledger.gate(Say(200, {"attempt": "first"}))
    ledger.answers(gate, Say(200, {"attempt": "second"}))
    call = agent.begin("model/t", via=sleeper)
    ledger.wait_for(1)
    sleeper.signal(signal.SIGSTOP)
    agent.wait_for("succeeded")
    gate.open()
    sleeper.signal(signal.SIGCONT)
    assert call.result().json() == agent.call("model/t").json() == {"attempt": "second"}


def test_an_effect_that_recovery_will_restart_is_not_reported_as_released(pair, ledger):
    _, sleeper = pair.replicas
    agent = pair.caller(ledger)
    with pair.connect() as holder:
        with pair.connect() as blocker:
            blocker.execute("lock table payments")
            call = agent.begin("ledger/payments", "k", {"account": "a"}, via=sleeper)
            until(lambda: blocked_statements(pair))
            # This keeps recovery from starting the effect again before its owner has woken.
            holder.execute("select pg_advisory_xact_lock(%s)", [AUTHORITY_LOCK])
            sleeper.signal(signal.SIGSTOP)
            until(lambda: pair.sql("select 1 from effect_gateway.effects where state = 'released'"))
        sleeper.signal(signal.SIGCONT)
        until(lambda: pair.sql("select 1 from effect_gateway.receipts where type = 'late_answer'"))
    assert call.result().headers.get("effect-state") != "released"
    agent.wait_for("succeeded")
    assert pair.sql("select count(*) from payments") == [(1,)]


def test_an_owner_frozen_past_the_calls_timeout_still_reads_the_answer_that_came(pair, ledger):
    agent, gate = pair.caller(ledger), ledger.holds()
    call = agent.begin("brief/t", via=pair.replicas[1])
    ledger.wait_for(1)
    pair.replicas[1].signal(signal.SIGSTOP)
    gate.open()
    agent.wait_for("in_doubt")
    until(lambda: pair.sql("select deadline + '1s' < now() from effect_gateway.effects")[0][0])
    pair.replicas[1].signal(signal.SIGCONT)
    assert (call.result().status_code, agent.effect()["state"]) == (201, "succeeded")


def test_a_replica_frozen_with_the_authority_lock_is_evicted_and_sends_nothing(pair, ledger):
    _, sleeper = pair.replicas
    agent = pair.caller(ledger)
    agent.get("/v1/effects", via=sleeper)
    with pair.connect() as blocker:
        # The admission takes the authority lock, and then stops at this table.
        blocker.execute("lock table effect_gateway.paused_tools")
        call = agent.begin("api/t", via=sleeper)
        # Recovery's scan stops there too, but holds no such lock.
        holder = (
            "select 1 from pg_stat_activity join pg_locks using (pid) "
            "where wait_event = 'relation' and locktype = 'advisory' "
            "and datname = current_database()"
        )
        until(lambda: pair.sql(holder))
        sleeper.signal(signal.SIGSTOP)
    pair.revoke(agent.grant)
    sleeper.signal(signal.SIGCONT)
    assert problem(call.result()) in [(503, "unavailable"), (403, "denied")]
    assert (len(ledger), agent.effect()) == (0, None)


def test_sigterm_finishes_running_calls_refuses_new_ones_and_hands_the_lease_back(pair, ledger):
    _, leaver = pair.replicas
    agent, gate = pair.caller(ledger), ledger.holds()
    running = agent.begin("api/t", via=leaver)
    ledger.wait_for(1)
    leaver.signal(signal.SIGTERM)
    until(lambda: not leaver.ready())
    refused = agent.call("api/t", "new", via=leaver)
    assert (problem(refused), refused.json()["next"]) == ((503, "unavailable"), "retry_same_key")
    assert agent.request("GET", "/healthz", via=leaver).status_code == 200
    gate.open()
    assert running.result().status_code == 201
    assert leaver.process.wait(30) == 0
    assert replayed(agent.call("api/t"))
    assert pair.sql("select count(*) from effect_gateway.owners where ended_at is null") == [(1,)]
    assert len(ledger) == 1


def test_a_call_that_outlasts_the_drain_is_left_to_recovery(deploy, tool, ledger):
    deployment = deploy(
        TOOLS.format(url=tool.url), replicas=2, drain_seconds=0.2, lease_seconds=600
    )
    agent = deployment.caller(ledger)
    ledger.holds()
    agent.begin("api/t", via=deployment.replicas[1])
    ledger.wait_for(1)
    deployment.replicas[1].stop()
    assert agent.wait_for("in_doubt")["grounds"] == "owner_dead"
