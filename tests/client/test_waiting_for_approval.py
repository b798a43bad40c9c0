"""No model is kept waiting for a person, and its call is carried out once after the approval."""

import asyncio
import logging
import uuid

import httpx
import pytest
import requests

from effect_client import ApprovalPending, Client, EffectError, keyed
from effect_client._calls.guards import guard
from effect_client.hooks.httpx import Transport
from effect_client.hooks.requests import mount
from effect_client.protocol import model_text
from tests.support import programs

PAYMENT = {"amount": 5}


@pytest.fixture
def payer(gateway, ledger):
    return gateway.caller(approve_over={"body.amount": 1})


@pytest.fixture
def client(gateway, payer, ledger, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    with httpx.Client(headers={"X-Test": ledger.name}) as http:
        yield Client(gateway.replicas[0].url, payer.token, http=http)


class Waited(BaseException):
    """No framework or guard takes it for a tool's error."""


@pytest.fixture(autouse=True)
def _end_any_wait_for_approval(caplog):
    """The client logs each pause before it takes it, so no test needs a clock."""

    def refuse(record):
        if "waits for a person" in record.getMessage() and record.levelno == logging.INFO:
            raise Waited
        return True

    log = logging.getLogger("effect_client")
    caplog.set_level(logging.INFO, log.name)
    log.addFilter(refuse)
    yield
    log.removeFilter(refuse)


def approve(gateway, payer):
    (effect,) = payer.get("/v1/effects", state="pending")["effects"]
    gateway.operator.post(f"/v1/effects/{effect['id']}/approve")


def pay(client, **options):
    return client.call("api", "POST", "/pay", json=PAYMENT, **options).state


def in_words(call):
    try:
        return call()
    except EffectError as error:
        return error.for_model()


def graph_of(node, saver):
    from langgraph.graph import START, MessagesState, StateGraph

    return StateGraph(MessagesState).add_node("only", node).add_edge(START, "only").compile(saver)


@pytest.fixture
def saver(tmp_path):
    programs.framework("langgraph")
    from langgraph.checkpoint.sqlite import SqliteSaver

    with SqliteSaver.from_conn_string(str(tmp_path / "graph.db")) as saver:
        yield saver


THREAD = {"configurable": {"thread_id": "one"}}


def on_langgraph(request, body, is_guarded):
    """Each of these gives a function that runs one and the same tool call, for its result."""
    saver = request.getfixturevalue("saver")
    from langchain_core.messages import AIMessage
    from langchain_core.tools import tool
    from langgraph.prebuilt import ToolNode, ToolRuntime

    from effect_client.langgraph import guarded

    def pay(runtime: ToolRuntime) -> str:
        """Pay."""
        return body()

    graph = graph_of(ToolNode([tool(guarded(pay) if is_guarded else pay)]), saver)
    asked = {"messages": [AIMessage("", tool_calls=[{"name": "pay", "id": "c-1", "args": {}}])]}
    return lambda: graph.invoke(asked, THREAD, durability="sync")["messages"][-1].content


def on_openai_agents(_, body, is_guarded):
    programs.framework("agents")
    from agents import Agent, RunConfig, Runner, RunState, function_tool
    from agents.testing import ScriptedModel, assistant_message, function_call
    from agents.tool_context import ToolContext

    from effect_client.openai_agents import guarded

    def pay(context: ToolContext) -> str:
        return body()

    call = function_call("pay", {}, call_id=f"call_{uuid.uuid4().hex}")
    model = ScriptedModel([[call], [assistant_message("")], [assistant_message("")]])
    tool = function_tool(guarded(pay) if is_guarded else pay, needs_approval=True)
    agent, config = Agent("a", model=model, tools=[tool]), RunConfig(tracing_disabled=True)
    saved = asyncio.run(Runner.run(agent, "Pay.", run_config=config)).to_state().to_string()

    async def resume():
        state = await RunState.from_string(agent, saved)
        state.approve(state.get_interruptions()[0])
        await Runner.run(agent, state, run_config=config)
        return model.calls[-1].input[-1]["output"]

    return lambda: asyncio.run(resume())


def on_pydantic_ai(_, body, is_guarded):
    programs.framework("pydantic_ai")
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, RunContext
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from effect_client.pydantic_ai import guarded

    def respond(messages, _):
        said = messages[-1].parts[-1].content
        return ModelResponse([ToolCallPart("pay", {}, "c-1") if said == "Pay." else TextPart(said)])

    def pay(context: RunContext) -> str:
        return body()

    agent = Agent(FunctionModel(respond), output_type=[str, DeferredToolRequests])
    agent.tool(requires_approval=True)(guarded(pay) if is_guarded else pay)
    saved = asyncio.run(agent.run("Pay.")).all_messages()
    approved = DeferredToolResults(approvals={"c-1": True})
    return lambda: (
        asyncio.run(agent.run(message_history=list(saved), deferred_tool_results=approved)).output
    )


@pytest.mark.parametrize("is_guarded", [True, False], ids=["guarded", "own key"])
@pytest.mark.parametrize("framework", [on_langgraph, on_openai_agents, on_pydantic_ai])
def test_the_model_hears_at_once(request, gateway, payer, client, ledger, framework, is_guarded):
    def body():
        return pay(client) if is_guarded else in_words(lambda: pay(client, key="k"))

    call_the_tool = framework(request, body, is_guarded)
    assert call_the_tool().startswith(model_text.WAITING) and len(ledger) == 0
    approve(gateway, payer)
    assert call_the_tool() == "succeeded" and len(ledger) == 1
    with pytest.raises(Waited):  # outside the tool, though the framework is loaded
        pay(client, key="other")


@pytest.mark.parametrize("library", ["httpx", "requests"])
def test_a_hook_in_a_tool_does_not_wait_either(request, gateway, payer, client, ledger, library):
    tools = {"api": "http://127.0.0.1:1"}
    if library == "httpx":
        http = httpx.Client(transport=Transport(client, tools))
    else:
        http = mount(requests.Session(), client, tools)

    def post():
        with keyed("claim", 11):
            return http.post("http://127.0.0.1:1/pay", json=PAYMENT).headers["effect-state"]

    call_the_tool = on_langgraph(request, lambda: in_words(post), is_guarded=False)
    assert call_the_tool().startswith(model_text.WAITING)
    approve(gateway, payer)
    assert call_the_tool() == "succeeded" and len(ledger) == 1


def test_a_graph_is_interrupted_and_resumes_under_its_key(gateway, payer, client, ledger, saver):
    from langgraph.types import Command

    from tests.client.test_manual import examples

    names = {"client": client}
    exec(next(each for each in examples() if "interrupt(" in each), names)
    graph = graph_of(lambda _: names["refund"](PAYMENT) and None, saver)
    (paused,) = graph.invoke({"messages": []}, THREAD, durability="sync")["__interrupt__"]
    (early,) = graph.invoke(Command(resume=True), THREAD, durability="sync")["__interrupt__"]
    assert early.value == paused.value and len(ledger) == 0
    gateway.operator.post(f"/v1/effects/{paused.value}/approve")
    assert "__interrupt__" not in graph.invoke(Command(resume=True), THREAD, durability="sync")
    assert len(ledger) == len(payer.get("/v1/effects")["effects"]) == 1


def test_the_program_can_choose(connect, payer):
    def as_a_step(call):
        return guard(call, lambda _: ["step"])()

    usual, hasty, patient = (
        connect(token=payer.token, wait_for_approval=each) for each in (None, False, True)
    )
    assert as_a_step(lambda: pay(usual)).startswith(model_text.WAITING)
    for at_once in (
        lambda: pay(hasty, key="k"),
        lambda: pay(hasty, key="k", deadline_seconds=60),
        lambda: pay(patient, key="k", wait_for_approval=False),
    ):
        with pytest.raises(ApprovalPending) as pending:
            at_once()
    for waiting in (
        lambda: pay(usual, key="k"),
        lambda: hasty.wait(pending.value),
        lambda: as_a_step(lambda: pay(patient)),
        lambda: as_a_step(lambda: pay(usual, deadline_seconds=60)),
    ):
        with pytest.raises(Waited):
            waiting()
