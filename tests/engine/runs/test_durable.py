"""A durable function is bound to its id and input, and is finished by whichever worker can."""

import asyncio
import re
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from effect_client import (
    ApprovalPending,
    AsyncClient,
    Client,
    PayloadMismatch,
    ResultUnavailable,
    RunFailed,
)
from effect_client.audit.invariants import Invariants
from gateway.admin.restore import restore
from gateway.config.load import load
from gateway.config.runs import Runs
from gateway.model.changes.actions import Actor
from tests import ROOT
from tests.admin.test_restore import back_up  # noqa: F401
from tests.support import programs
from tests.support.deployment import problem
from tests.support.logs import log_of
from tests.support.waiting import until


@contextmanager
def working(client):
    stop = threading.Event()
    with ThreadPoolExecutor(1) as threads:
        worker = threads.submit(client.work, stop=stop)
        try:
            yield
        finally:
            stop.set()
        worker.result()


def reaches(agent, run_id, **wanted):
    return until(lambda: wanted.items() <= agent.get(f"/v1/runs/{run_id}").items())


def test_calling_again_waits_for_the_result_or_returns_it(site, client, connect, ledger):
    def pay(run, amount, *, tags=None):
        return run.call("api", "POST", "/pay", json={"amount": amount}).json(), 1.0, 2**70

    durable, gate = client.durable(pay), ledger.holds()
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(durable, "r", 5, tags={"a": 1, "b": 2}) for _ in range(3)]
        ledger.wait_for(1)
        gate.open()
    again = durable("r", amount=5.0, tags={"b": 2, "a": 1})
    assert [repr(call.result()) for call in calls] == [repr(again)] * 3 and len(ledger) == 1
    with pytest.raises(PayloadMismatch, match=r"input\.amount"):
        durable("r", 6, tags={"a": 1, "b": 2})
    with client.run("r") as run:
        assert run.call("api", "POST", "/pay", json={"amount": 5}).replayed
    assert connect(token=site.caller().token).durable(pay)("r", 6) != again


def test_attempts_are_bounded_and_then_a_person_is_needed(client, agent, ledger):
    attempts = []

    @client.durable
    def flaky(run):
        run.call("api", "POST", "/pay")
        attempts.append(run.attempt)
        return 1 / (run.attempt > 3)

    with working(client):
        with pytest.raises(ZeroDivisionError):
            flaky("r")
        reaches(agent, "r", attempt=3, state="in_doubt", recovering=False)
    offer = {"worker": str(uuid.uuid4()), "functions": ["flaky"]}
    assert agent.post("/v1/runs/pick-up", **offer) == {"run": None}
    assert flaky("r") == 1 and attempts == [1, 2, 3, 4] and len(ledger) == 1


def test_a_run_is_offered_once_and_only_to_its_own_callers_function(site, agent):
    first = {"id": "r", "worker": str(uuid.uuid4())}
    for _ in range(2):  # as when an answer is lost
        assert agent.post("/v1/runs/claim", **first, function="f", input="[1.0]")["attempt"] == 1
    for _ in range(2):
        assert agent.post("/v1/runs/end", **first, ending="interrupted")["recovering"]
    offer = {"worker": str(uuid.uuid4()), "functions": ["g", "f"]}
    due = "select due_at < now() from effect_gateway.effects where caller = %s"
    until(lambda: site.sql(due, [agent.name])[0][0])
    assert site.caller().post("/v1/runs/pick-up", **offer)["run"] is None
    assert agent.post("/v1/runs/pick-up", **offer | {"functions": ["g"]})["run"] is None
    picked = agent.post("/v1/runs/pick-up", **offer)["run"]
    assert (picked["input"], picked["attempt"]) == ("[1.0]", 2)
    assert agent.post("/v1/runs/pick-up", **offer)["run"] == picked
    assert agent.post("/v1/runs/pick-up", **offer | {"worker": first["worker"]})["run"] is None


def test_a_run_that_waits_for_approval_uses_no_attempts_and_then_goes_on(site, connect, ledger):
    agent = site.caller(ledger, approve_over={"body.amount": 100})
    client = connect(token=agent.token)

    @client.durable
    def refund(run, amount):
        if run.attempt == 1 and not amount:
            raise KeyError
        run.call("api", "POST", "/refunds", json={"amount": amount}, deadline_seconds=3)

    with pytest.raises(ApprovalPending) as pending:
        refund("large", 500)
    with pytest.raises(KeyError):
        refund("later", 0)
    with working(client):
        reaches(agent, "later", state="succeeded")
        assert agent.get("/v1/runs/large")["attempt"] == 1
        site.operator.post(f"/v1/effects/{pending.value.effect_id}/approve")
        reaches(agent, "large", state="succeeded")
    assert len(ledger) == 2


def test_a_stopped_run_stays_so_until_an_operator_reopens_it(site, client, agent):
    results = [{"a set"}, "x" * 300_000, "mended"]

    @client.durable
    def report(run):
        return results[run.attempt - 1]

    for cause in ("must be JSON", "cannot be recorded"):
        for _ in range(2):
            with pytest.raises(RunFailed, match=cause):
                report("r")
        effect = f"/v1/effects/{agent.get('/v1/runs/r')['effect_id']}"
        site.operator.post(f"{effect}/reopen")
    with working(client):
        reaches(agent, "r", state="succeeded")
    assert report("r") == "mended"
    site.operator.post(f"{effect}/erase")
    with pytest.raises(ResultUnavailable, match="stays spent"):
        report("r")


def test_a_worker_that_is_cancelled_hands_its_runs_back(site, agent):
    async def main():
        async with AsyncClient(site.url, agent.token) as client:

            @client.durable
            async def slow(run):
                if run.attempt == 1:
                    raise KeyError
                began.set()
                await asyncio.Event().wait()

            began = asyncio.Event()
            with pytest.raises(KeyError):
                await slow("r")
            worker = asyncio.create_task(client.work())
            await began.wait()
            worker.cancel()
            await asyncio.wait([worker])

    asyncio.run(main())
    run = agent.get("/v1/runs/r")
    assert (run["attempt"], run["grounds"], run["recovering"]) == (2, "caller", True)


def test_a_function_that_cannot_be_durable_is_refused(client):
    async def awaited(run):
        pass

    def plain(run, value):
        pass

    for function, said in [(awaited, "AsyncClient"), (lambda: None, "first parameter")]:
        with pytest.raises(TypeError, match=said):
            client.durable(function)
    with pytest.raises(ValueError, match="no durable function"):
        client.work()
    with pytest.raises(TypeError, match="must be JSON"):
        client.durable(plain)("r", object())


def test_runs_expire_and_a_restore_stops_those_that_may_have_lost_steps(
    deploy,
    back_up,  # noqa: F811
    tool,
    ledger,
):
    tools = f'[tools.api]\nurl = "{tool.url}"\n[runs]\nlease_seconds = 600\n'
    deployment = deploy(tools + "retention_days = 0.000005", name="prod")
    (replica,), agent = deployment.replicas, deployment.caller(ledger)
    held = {"worker": str(uuid.uuid4()), "function": "f"}
    agent.post("/v1/runs/claim", id="old", **held)
    with Client(replica.url, agent.token) as client, client.run("done") as run:
        run.remember("private")
    reaches(agent, "done", id=None, steps=[])
    replica.stop()
    backup = back_up(deployment.database_url)

    replica.start()
    agent.post("/v1/runs/claim", id="new", **held)
    marks = {"Effect-Run": "old", "Effect-Worker": held["worker"], "Effect-Step": "1"}
    step = agent.call("api/pay", None, headers=marks).headers["effect-id"]
    replica.stop()
    with log_of(deployment) as log:
        export = log.export()
    deployment.database_url = backup
    deployment.configure(tools, name="prod")
    with log_of(deployment) as log:
        log.run(restore(log.access, Actor("test"), export, []))
        log.verified("restored.jsonl")

    replica.start()
    deployment.operator.post("/v1/tools/api/resume")
    old, new = agent.get("/v1/runs/old"), agent.get("/v1/runs/new")
    assert {(run["state"], run["grounds"]) for run in (old, new)} == {("failed", "restored")}
    assert agent.get(f"/v1/effects/{step}")["run"] == old["effect_id"]
    refused = agent.call("api/pay", None, headers=marks | {"Effect-Step": "2"})
    assert problem(refused) == (409, "run_superseded") and len(ledger) == 1


def test_the_verifier_catches_a_step_admitted_for_an_attempt_that_is_over():
    run = {"effect_id": "r", "run": "r", "key_digest": "01", "attempt": 1}
    step = {"effect_id": "s", "run": "r", "key_digest": "02", "revision": 1, "run_attempt": 1}
    admitted = {"type": "admitted", "state": "running", "time": "2031-01-01T00:00:00Z"}
    dead = run | admitted | {"type": "in_doubt", "state": "in_doubt", "revision": 2}

    def broken(*receipts):
        invariants = Invariants()
        return [invariants.broken_by(each | {"index": n}) for n, each in enumerate(receipts)]

    began = run | admitted | {"revision": 1}
    assert not any(broken(began, step | admitted, dead))
    assert "which is over" in broken(began, dead, step | admitted)[-1][0]


def test_the_manuals_examples_run(site, agent, ledger, tmp_path, monkeypatch):
    programs.framework("openai")
    text = (ROOT / "docs/runs.md").read_text()
    assert all(f"`{name}`" in text for name in Runs.model_fields)
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    (tmp_path / "gateway.toml").write_text("".join(re.findall(r"```toml\n(.*?)```", text, re.S)))
    assert load(tmp_path / "gateway.toml").tools["openai"].profile_name == "openai"

    text = text.replace('"travel"', '"api"').replace("token)", "token, http=marked)")
    text = text.replace("client.work()", "client.work(stop=stop)")
    (stop := threading.Event()).set()
    with httpx.Client(headers={"X-Test": ledger.name}, verify=False) as marked:
        for _ in range(2):
            names = {"url": site.url, "token": agent.token, "marked": marked, "stop": stop}
            for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
                exec(example, names)
    assert len(ledger) == 5
