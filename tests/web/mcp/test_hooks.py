"""The client library gives MCP clients their keys."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
from mcp import MCPError

from effect_client import AsyncClient, EffectError, OutcomeUnknown, RunDiverged, keyed
from effect_client.hooks.mcp import Keys, call_meta, heed
from effect_client.protocol import model_text
from tests.support.programs import framework
from tests.web.mcp.support import asynchronous, connect, consent, verdict


def address(site, caller):
    return f"{site.replicas[0].url}/mcp/json", {"Authorization": f"Bearer {caller.token}"}


@asynchronous
async def test_the_official_client_takes_its_key_from_the_context(site, caller, book, ref):
    async with connect(site, caller, "json", middleware=[Keys()]) as client:
        assert verdict(await client.call_tool("create", {"ref": ref})) == (None, "key_missing")
        with keyed("order", 7):
            first = await client.call_tool("create", {"ref": ref})
            other = await client.call_tool("dotted.name", {"ref": ref})
    async with connect(site, caller, "json") as plain:
        with keyed("order", 7):
            again = await plain.call_tool("create", {"ref": ref}, meta=call_meta("create"))
    assert [verdict(each)[1] for each in (first, other, again)] == [False, False, True]
    assert len(book[ref]) == 2


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@asynchronous
async def test_in_a_run_each_call_is_a_step_with_all_its_rounds(site, caller, book, ref, mode):
    async def work():
        options = {"middleware": [Keys()], "elicitation_callback": consent}
        async with (
            AsyncClient(site.replicas[0].url, caller.token) as gateway,
            connect(site, caller, "events", mode, **options) as client,
            gateway.run(ref),
        ):
            asking = "rounds" if mode == "auto" else "elicit"
            results = [await client.call_tool("find", {"ref": ref})]
            results += [
                await client.call_tool(each, {"ref": ref}) for each in ("create", "windowed")
            ]
            results.append(await client.call_tool(asking, {"ref": f"{ref}-asked"}))
            return [each.structured_content for each in results]

    first = await work()
    assert first[:3] == [{"found": []}, {"ticket": 1}, {"ticket": 2}]
    aged = "update effect_gateway.effects set updated_at = now() - interval '2h' where caller = %s"
    site.sql(aged, [caller.name])
    assert await work() == first
    assert len(book[ref]) == 2
    steps = [each["step"] for each in caller.get("/v1/effects", tool="events")["effects"]]
    assert steps == ["4", "3", "2", "1"]


@asynchronous
async def test_openai_agents_resumes_a_call_under_its_key(site, caller, book, ref):
    framework("agents")
    from agents import Agent, RunConfig, Runner, RunState
    from agents.mcp import MCPServerStreamableHttp
    from agents.testing import ScriptedModel, assistant_message, function_call

    from effect_client.openai_agents import mcp_failure, mcp_meta

    url, headers = address(site, caller)
    call = function_call("create", {"ref": ref}, call_id=f"call_{ref}")
    model = ScriptedModel([[call], [assistant_message("Done.")], [assistant_message("Done.")]])
    async with MCPServerStreamableHttp(
        {"url": url, "headers": headers},
        client_session_timeout_seconds=60,
        require_approval="always",
        tool_meta_resolver=mcp_meta,
        failure_error_function=mcp_failure,
    ) as server:
        agent, config = (
            Agent("a", model=model, mcp_servers=[server]),
            RunConfig(tracing_disabled=True),
        )
        saved = (await Runner.run(agent, "Go.", run_config=config)).to_state().to_string()
        for _ in range(2):
            state = await RunState.from_string(agent, saved)
            state.approve(state.get_interruptions()[0])
            result = await Runner.run(agent, state, run_config=config)
            assert "ticket" in str(result.to_input_list())
    assert len(book[ref]) == 1


@asynchronous
async def test_a_model_hears_at_once_that_a_call_waits_for_approval(site, book, ref):
    framework("agents"), framework("pydantic_ai")
    import agents
    import pydantic_ai
    from agents.mcp import MCPServerStreamableHttp
    from agents.testing import ScriptedModel, assistant_message, function_call
    from pydantic_ai.mcp import MCPToolset
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from effect_client.openai_agents import mcp_failure
    from effect_client.pydantic_ai import process_tool_call

    url, headers = address(site, site.caller(approve_over={"body.amount": "5"}))
    arguments = {"ref": ref, "amount": 9}

    def respond(messages, _):
        asked, told = ToolCallPart("keyed", arguments), messages[-1].parts[-1]
        return ModelResponse([asked if len(messages) == 1 else TextPart(told.content)])

    tools = MCPToolset(url, headers=headers, process_tool_call=process_tool_call, init_timeout=60)
    result = await pydantic_ai.Agent(FunctionModel(respond), toolsets=[tools]).run("Go.")
    assert result.output.startswith(model_text.WAITING)

    call = function_call("keyed", arguments, call_id="c-1")
    model = ScriptedModel([[call], [assistant_message("Done.")]])
    async with MCPServerStreamableHttp(
        {"url": url, "headers": headers},
        client_session_timeout_seconds=60,
        failure_error_function=mcp_failure,
    ) as server:
        agent = agents.Agent("a", model=model, mcp_servers=[server])
        await agents.Runner.run(agent, "Go.", run_config=agents.RunConfig(tracing_disabled=True))
    assert model_text.WAITING in str(model.calls[-1].input) and book[ref] == []


@asynchronous
async def test_pydantic_ai_resumes_a_call_and_is_not_asked_to_repeat_one_in_doubt(
    site, caller, book, ref
):
    framework("pydantic_ai")
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults
    from pydantic_ai.mcp import MCPToolset
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
    from pydantic_ai.models.function import FunctionModel

    from effect_client.pydantic_ai import process_tool_call

    def respond(messages, _):
        calls = [ToolCallPart("create", {"ref": ref, "then": then}) for then in ("", "error1")]
        return ModelResponse(calls if len(messages) == 1 else [TextPart("Done.")])

    url, headers = address(site, caller)
    tools = MCPToolset(url, headers=headers, process_tool_call=process_tool_call, init_timeout=60)
    agent = Agent(
        FunctionModel(respond),
        toolsets=[tools.approval_required()],
        output_type=[str, DeferredToolRequests],
    )
    saved = (await agent.run("Go.")).all_messages()
    for _ in range(2):
        approved = DeferredToolResults(
            approvals={call.tool_call_id: True for call in saved[-1].tool_calls}
        )
        result = await agent.run(message_history=list(saved), deferred_tool_results=approved)
        done, unknown = result.new_messages()[0].parts
        assert isinstance(unknown, ToolReturnPart) and model_text.UNKNOWN in unknown.content
        assert "ticket" in done.content
    assert len(book[ref]) == 2


@pytest.mark.parametrize("hook", ["sdk", "agents"])
@asynchronous
async def test_a_run_does_not_go_past_a_call_in_doubt(site, caller, book, ref, hook):
    arguments = {"ref": ref, "then": "error1"}

    async def with_the_sdk():
        async with connect(site, caller, "json", middleware=[Keys()]) as client:
            for _ in range(2):
                with suppress(EffectError):
                    await client.call_tool("create", arguments)

    async def with_agents():
        framework("agents")
        from agents import Agent, RunConfig, Runner
        from agents.mcp import MCPServerStreamableHttp
        from agents.testing import ScriptedModel, assistant_message, function_call

        from effect_client.openai_agents import mcp_failure, mcp_meta, mcp_result

        url, headers = address(site, caller)
        calls = [[function_call("create", arguments, call_id=f"call_{n}")] for n in range(2)]
        async with MCPServerStreamableHttp(
            {"url": url, "headers": headers},
            client_session_timeout_seconds=60,
            tool_meta_resolver=mcp_meta,
            failure_error_function=mcp_failure,
            custom_data_extractor=mcp_result,
        ) as server:
            model = ScriptedModel([*calls, [assistant_message("Done.")]])
            agent = Agent("a", model=model, mcp_servers=[server])
            await Runner.run(agent, "Go.", run_config=RunConfig(tracing_disabled=True))

    async with AsyncClient(site.replicas[0].url, caller.token) as gateway:
        with pytest.raises(OutcomeUnknown):
            async with gateway.run(ref):
                await (with_the_sdk if hook == "sdk" else with_agents)()
    assert len(book[ref]) == 1


async def give_up_on(calling, book, ref):
    """Cancel the work once the tool has its call, as a timeout would."""
    task = asyncio.create_task(calling)
    await asyncio.to_thread(book.wait_for, ref)
    task.cancel()
    await asyncio.wait([task])
    book.release(ref)


@pytest.mark.parametrize("asker", ["the same task", "a task of its own"])
@asynchronous
async def test_a_run_does_not_repeat_a_call_that_it_gave_up_on(site, caller, book, ref, asker):
    async def create(**arguments):
        heed(await client.call_tool("create", arguments, meta=call_meta("create", arguments)))

    slow = {"ref": ref, "then": "wait"}
    async with (
        AsyncClient(site.replicas[0].url, caller.token) as gateway,
        connect(site, caller, "json") as client,
    ):
        with pytest.raises(OutcomeUnknown):
            async with gateway.run(ref):
                await asyncio.gather(*(create(ref=f"{ref}-heard") for _ in range(2)))
                refused = {"ref": f"{ref}-refused", "then": "error-32601"}
                with pytest.raises(MCPError) as raised:
                    await client.call_tool("refusing", refused, meta=call_meta("refusing", refused))
                heed(raised.value)
                await create(ref=f"{ref}-heard")
                if asker == "the same task":
                    calling = client.call_tool("create", slow, meta=call_meta("create", slow))
                else:
                    calling = create(**slow)
                await give_up_on(calling, book, ref)
                await create(ref=ref, note="once more")
    assert (len(book[f"{ref}-heard"]), len(book[ref])) == (3, 1)


@asynchronous
async def test_a_run_stops_at_an_error_that_may_follow_the_action(site, caller, book, ref):
    arguments = {"ref": ref, "then": "refuse"}
    async with (
        AsyncClient(site.replicas[0].url, caller.token) as gateway,
        connect(site, caller, "json") as client,
    ):
        with pytest.raises(OutcomeUnknown, match="no such order"):
            async with gateway.run(ref):
                for _ in range(2):
                    meta = call_meta("create", arguments)
                    heed(await client.call_tool("create", arguments, meta=meta))
    assert len(book[ref]) == 1


@asynchronous
async def test_openai_agents_does_not_repeat_a_call_that_was_given_up(site, caller, book, ref):
    framework("agents")
    from agents import Agent, RunConfig, Runner
    from agents.mcp import MCPServerStreamableHttp
    from agents.testing import ScriptedModel, assistant_message, function_call

    from effect_client.openai_agents import mcp_failure, mcp_meta, mcp_result

    def ask(*turns):
        calls = [
            [function_call("create", each, call_id=f"call_{n}{m}") for m, each in enumerate(turn)]
            for n, turn in enumerate(turns)
        ]
        model = ScriptedModel([*calls, [assistant_message("Done.")]])
        agent = Agent("a", model=model, mcp_servers=[server])
        return Runner.run(agent, "Go.", run_config=RunConfig(tracing_disabled=True))

    url, headers = address(site, caller)
    heard = {"ref": f"{ref}-heard"}
    async with (
        AsyncClient(site.replicas[0].url, caller.token) as gateway,
        MCPServerStreamableHttp(
            {"url": url, "headers": headers},
            client_session_timeout_seconds=60,
            tool_meta_resolver=mcp_meta,
            failure_error_function=mcp_failure,
            custom_data_extractor=mcp_result,
        ) as server,
    ):
        with pytest.raises(OutcomeUnknown):
            async with gateway.run(ref):
                await ask([heard, heard], [heard])
                await give_up_on(ask([{"ref": ref, "then": "wait"}]), book, ref)
                await ask([{"ref": ref, "note": "once more"}])
    assert (len(book[heard["ref"]]), len(book[ref])) == (3, 1)


class Crash(Exception):
    pass


@asynccontextmanager
async def clients(site, caller):
    async with (
        AsyncClient(site.replicas[0].url, caller.token) as gateway,
        connect(site, caller, "json", middleware=[Keys()]) as client,
    ):
        yield gateway, client


@asynchronous
async def test_a_resumed_call_does_not_take_a_parallel_ones_step(site, caller, book, ref):
    async with clients(site, caller) as (gateway, client):
        with suppress(Crash):
            async with gateway.run(ref):
                await asyncio.gather(client.call_tool("create", {"ref": f"{ref}-a"}))
                raise Crash
        async with gateway.run(ref):
            await asyncio.gather(*(client.call_tool("create", {"ref": f"{ref}-{n}"}) for n in "ba"))
    assert len(book[f"{ref}-a"]) == len(book[f"{ref}-b"]) == 1


@asynchronous
async def test_a_run_that_went_past_a_refusal_stops_rather_than_repeat_a_step(site, book, ref):
    async with clients(site, site.caller(action="json.create")) as (gateway, client):
        for error in (Crash, RunDiverged):
            with pytest.raises(error):
                async with gateway.run(ref):
                    for name in ("find", "create"):
                        await client.call_tool(name, {"ref": ref})
                    raise Crash
    assert len(book[ref]) == 1
