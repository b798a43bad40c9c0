"""The client says what was undone and what was not, and an undone run never goes on."""

import asyncio
import json
import pickle
import re
import uuid
from datetime import UTC, datetime

import httpx
import pytest

from effect_client import (
    ApprovalPending,
    AsyncClient,
    Client,
    Conflict,
    Denied,
    EffectError,
    GatewayUnreachable,
    NoAnswer,
    NotFound,
    OutcomeUnknown,
    RunFailed,
    RunUndone,
    UndoIncomplete,
    Undone,
)
from effect_client._calls import undos
from effect_client._calls.guards import guard
from effect_client.protocol import model_text
from tests import ROOT
from tests.engine.undo.conftest import sent, site  # noqa: F401
from tests.support.relay import CUT_AFTER
from tests.support.tool import DROP, Say
from tests.support.waiting import until
from tests.web.mcp.support import Raw


@pytest.fixture
def gateway(site):  # noqa: F811
    return site


@pytest.fixture
def agent(gateway, ledger):
    gateway.grant(agent := gateway.caller(ledger), "crm.task.undo")
    return agent


@pytest.fixture
def plain(gateway, agent, ledger):
    with httpx.Client(headers={"X-Test": ledger.name}, verify=False) as http:
        yield Client(gateway.replicas[0].url, agent.token, http=http)


def failure(kind, function, *arguments, **options):
    with pytest.raises(kind) as raised:
        function(*arguments, **options)
    return raised.value


def task(caller, **options):
    return caller.call("crm", "POST", "/tasks", **options)


def paths(*answers):
    return [f"/tasks/{each.json()['id']}" for each in answers]


def test_an_effect_is_undone_once_though_the_answer_is_lost(connect, relay, ledger):
    client = connect(f"http://127.0.0.1:{relay.port}")
    made = task(client, key="k")
    assert client.effect(made.effect_id).undone_by is None
    trap = relay.trap(b"/undo", then=CUT_AFTER)
    undo = client.undo(made.effect_id, reason="Wrong customer")
    first = client.lookup("crm", "k")
    assert (first.undone_by, first.happened, undo.undoes) == (undo.id, True, first.id)
    assert (trap.sprung, sent(ledger)) == (True, paths(made))
    retry = failure(Undone, task, client, key="k")
    assert (retry.happened, retry.undone_by, retry.retryable) == (True, undo.id, False)


def test_an_undos_error_says_whether_the_undo_happened(plain, ledger):
    made, mail = task(plain, key="k"), plain.call("crm", "POST", "/mails", key="m")
    ledger.answers(Say(422), DROP)
    assert failure(Conflict, plain.undo, mail.effect_id).happened is False
    assert failure(Conflict, plain.undo, made.effect_id).happened is False
    assert failure(OutcomeUnknown, plain.undo, made.effect_id).happened is None
    assert failure(NotFound, plain.undo, str(uuid.uuid4())).happened is None


def test_an_undo_whose_answer_never_comes_is_not_said_to_have_caused_nothing(
    plain, agent, relay, ledger
):
    made, gate = task(plain, key="k"), ledger.holds()
    with Client(f"http://127.0.0.1:{relay.port}", agent.token, deadline_seconds=0.3) as hasty:
        with relay.refusing():
            failure(GatewayUnreachable, hasty.undo, made.effect_id)
        assert failure(NoAnswer, hasty.undo, made.effect_id).happened is None
    gate.open()
    assert (plain.undo(made.effect_id).undoes, sent(ledger)) == (made.effect_id, paths(made))


def test_an_undo_that_needs_approval_keeps_no_model_waiting(gateway, connect, ledger):
    agent = gateway.caller(ledger)
    gateway.grant(agent, "crm.charge.undo", approve_over={"body.amount": 1})
    client = connect(token=agent.token, wait_for_approval=False, deadline_seconds=20)
    made = client.call("crm", "POST", "/charges", key="k", json={"order": agent.name, "amount": 5})
    waiting = failure(ApprovalPending, client.undo, made.effect_id)
    assert (waiting.for_model().startswith(model_text.WAITING), len(ledger)) == (True, 1)


def test_no_refusal_tells_a_model_that_an_undone_effect_stands(gateway, plain, agent):
    guarded = guard(lambda: task(plain), lambda _: ["step"])
    for made in (task(plain, key="k"), guarded()):
        plain.undo(made.effect_id)
    told = [guarded(), failure(EffectError, task, plain, key="k", json={"other": 1}).for_model()]
    told.append(
        failure(
            EffectError,
            task,
            plain,
            key="k",
            content=b"{",
            headers={"Content-Type": "application/json"},
        ).for_model()
    )
    gateway.revoke(agent.grant)
    told.append((denied := failure(Denied, task, plain, key="k")).for_model())
    assert [each.partition(":")[0] for each in told] == ["Undone"] * 4
    assert "succeeded" not in str(denied)
    # So the adapters pass it on, and invite no retry.
    assert model_text.from_failure(told[0]) == told[0]


def test_an_mcp_client_is_told_that_an_effect_was_undone(gateway, agent, ledger, tool):
    def server(seen):
        content = [{"type": "text", "text": '{"booking": 7}'}]
        result = {"protocolVersion": "2025-11-25", "content": content}
        return Say(200, {"jsonrpc": "2.0", "id": json.loads(seen.body).get("id"), "result": result})

    ledger.answers(server)
    tool.unnamed.answers(server)
    try:
        mcp = Raw(agent, "desk")
        made = mcp.send(mcp.calling("book", "k"))
        gateway.operator.post(f"/v1/effects/{made.headers['effect-id']}/undo")
        for arguments in ({}, {"other": 1}):
            result = mcp.send(mcp.calling("book", "k", **arguments)).json()["result"]
            text = result["content"][0]["text"]
            assert text == f"{model_text.UNDONE} (effect {made.headers['effect-id']})"
    finally:
        tool.unnamed.answers(Say())


def test_a_recall_is_planned_started_and_followed(gateway, connect, plain, agent, ledger):
    made = [task(plain, key=key) for key in "ab"]
    mail = plain.call("crm", "POST", "/mails", key="m")
    operator = connect(token=gateway.operator.token)
    source = {"caller": agent.name, "since": datetime(2001, 1, 1, tzinfo=UTC)}
    plan = operator.plan_recall(**source)
    assert (str(plan), plan.finished, sent(ledger)) == ("2 to undo, 1 impossible", False, [])
    failure(ValueError, operator.follow_recall, plan)
    failure(TypeError, operator.start_recall, caller=agent.name, after="1h")
    failure(Denied, plain.start_recall, **source)
    failure(NotFound, operator.follow_recall, "none")

    gate = ledger.holds()
    started = operator.start_recall(caller=agent.name, since=plan.since, reason="It misbehaves")
    assert datetime.fromisoformat(started.since) == source["since"]
    late = failure(UndoIncomplete, operator.follow_recall, started, deadline_seconds=0)
    assert (late.recall.active, late.retryable, late.happened) == (True, True, None)
    gate.open()
    done = operator.follow_recall(started.id)
    assert (done.finished, sent(ledger)) == (True, paths(*made)[::-1])
    assert [(e.effect_id, e.why) for e in done.left] == [(mail.effect_id, "crm.mail has no undo.")]


def test_all_that_is_left_is_listed(plain, monkeypatch):
    monkeypatch.setattr(undos, "_PAGE_SIZE", 2)
    with plain.run("r") as run:
        mails = [run.call("crm", "POST", "/mails").effect_id for _ in range(5)]
        assert sorted(each.effect_id for each in run.undo().left) == sorted(mails)


@pytest.mark.parametrize("raised", [None, KeyError("ours")])
def test_a_run_that_is_undone_in_its_block_takes_no_step_and_ends_as_its_code_does(
    plain, agent, ledger, caplog, raised
):
    left_with = None
    try:
        with plain.run("r") as run:
            made = task(run), task(run)
            assert str(run.undo()) == "2 undone"
            failure(RunUndone, task, plain)
            failure(RunUndone, run.remember, 1)
            if raised:
                raise raised
    except KeyError as error:
        left_with = error
    assert (left_with, sent(ledger), len(ledger)) == (raised, paths(*made)[::-1], 4)
    assert (agent.get("/v1/runs/r")["state"], caplog.messages) == ("failed", [])
    again = failure(RunUndone, plain.run("r").__enter__)
    assert again.for_model().startswith(model_text.CALLED_OFF)


def test_an_undoing_stops_at_a_refusal_and_goes_on_when_asked_again(plain, ledger):
    with pytest.raises(KeyError), plain.run("r") as run:
        made = [task(run) for _ in range(3)]
        raise KeyError
    ledger.answers(Say(), Say(422), Say())
    stopped = pickle.loads(pickle.dumps(failure(UndoIncomplete, run.undo)))
    left = [(each.effect_id, each.verdict) for each in stopped.recall.left]
    assert left == [(made[1].effect_id, "failed"), (made[0].effect_id, "held_back")]
    assert "The tool refused its undo" in str(stopped) and not stopped.retryable
    assert sent(ledger) == paths(made[2], made[1])
    assert (str(plain.run("r").undo()), sent(ledger)[2:]) == ("3 undone", paths(made[1], made[0]))


def test_a_step_in_doubt_stops_the_undoing(plain, ledger):
    ledger.answers(Say(), DROP)
    with pytest.raises(UndoIncomplete, match="1 in doubt, 1 held back"), plain.run("r") as run:
        task(run)
        try:
            task(run)
        except OutcomeUnknown:
            run.undo()
    assert sent(ledger) == []


def test_a_run_whose_undoing_could_not_be_asked_for_does_not_succeed(agent, relay):
    with (
        Client(f"http://127.0.0.1:{relay.port}", agent.token) as client,
        pytest.raises(EffectError) as left,
        client.run("r") as run,
        relay.refusing(),
    ):
        unasked = failure(EffectError, run.undo, deadline_seconds=0.1)
    assert (left.value, agent.get("/v1/runs/r")["state"]) == (unasked, "in_doubt")


def test_a_run_that_is_held_finished_or_unknown_is_not_undone(plain, ledger):
    with plain.run("r") as run:
        task(run)
        # So short a deadline may also end with no answer.
        undo = plain.run("r").undo
        until(lambda: "holds" in str(failure(EffectError, undo, deadline_seconds=0.1)))
    assert "succeeded" in str(failure(Conflict, run.undo))
    with plain.run("r") as run:
        failure(Conflict, run.undo)
        assert task(run).replayed
    failure(NotFound, plain.run("other").undo)
    assert len(ledger) == 1


def test_a_reopened_run_that_is_undone_is_not_said_never_to_have_happened(gateway, plain):
    with pytest.raises(RunFailed), plain.run("r") as run:
        task(run)
        raise RunFailed("No rooms.")
    gateway.operator.post(f"/v1/effects/{run.effect_id}/reopen")
    assert str(run.undo()) == "1 undone"
    failure(RunUndone, plain.run("r").__enter__)


@pytest.mark.parametrize("error", [RunFailed("No rooms."), KeyError("No rooms.")])
def test_a_function_is_undone_on_failure_only_if_it_asks(plain, agent, ledger, error):
    made = []

    def book(run):
        made.append(task(run))
        raise error

    for run_id, durable in (("kept", plain.durable), ("r", plain.durable(undo_on_failure=True))):
        assert failure(type(error), durable(book), run_id) is error
    until(lambda: agent.get("/v1/runs/r")["undone"])
    assert "No rooms." in str(failure(RunUndone, durable(book), "r"))
    assert (len(made), sent(ledger)) == (2, paths(made[1]))


def test_async_runs_are_undone_in_each_way(gateway, agent, ledger):
    async def undo_three(client):
        @client.durable
        async def withdraw(run):
            await task(run)
            await run.undo()
            return "booked"

        @client.durable(undo_on_failure=True)
        async def fail(run):
            await task(run)
            raise RunFailed("No rooms.")

        async with client.run("block") as run:
            await task(run)
            assert (await run.undo()).finished
        with pytest.raises(RunUndone):
            await withdraw("withdrawn")
        for error in (RunFailed, RunUndone):
            with pytest.raises(error):
                await fail("failed")
        assert str(await client.run("failed").undo()) == "1 undone"

    async def connected():
        async with httpx.AsyncClient(headers={"X-Test": ledger.name}, verify=False) as http:
            await undo_three(AsyncClient(gateway.replicas[0].url, agent.token, http=http))

    asyncio.run(connected())
    assert [each.method for each in ledger.effects] == ["POST", "DELETE"] * 3


def test_the_manuals_example_says_what_it_prints(plain, ledger):
    section = (ROOT / "docs/runs.md").read_text().partition("## Undo a run")[2]
    example = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[0]
    printed = []
    names = {"client": plain, "print": printed.append}
    exec(example.replace('"travel"', '"crm"').replace("/rooms", "/tasks"), names)
    ledger.answers(Say(), Say(402), Say())
    names["travel"]("trip")
    assert f"# {printed[0]}\n" in example
