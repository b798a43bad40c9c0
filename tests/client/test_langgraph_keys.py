"""LangGraph gives a key only where it would give the same one after a crash."""

import pytest

from effect_client import NoStableKey
from tests.support import programs


@pytest.fixture
def lg(monkeypatch, tmp_path):
    programs.framework("langgraph")
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import START, MessagesState, StateGraph

    from effect_client.langgraph import key

    class Kit:
        def __init__(self, saver):
            self.saver, self.keys = saver, []

        def note(self, _=None):
            self.keys.append(key("pay"))

        def graph(self, node, saver):
            builder = StateGraph(MessagesState).add_node("only", node)
            return builder.add_edge(START, "only").compile(saver)

        def run(self, graph, given):
            return graph.invoke(given, {"configurable": {"thread_id": "one"}}, durability="sync")

    with SqliteSaver.from_conn_string(str(tmp_path / "graph.db")) as saver:
        yield Kit(saver)


@pytest.mark.parametrize("nested", [False, True])
def test_a_resumed_node_has_its_key_and_a_new_turn_has_another(lg, nested):
    def node(_):
        lg.note()
        if len(lg.keys) == 1:
            raise OSError

    graph = lg.graph(lg.graph(node, None) if nested else node, lg.saver)
    with pytest.raises(OSError):
        lg.run(graph, {"messages": []})
    lg.run(graph, None)
    lg.run(graph, {"messages": []})
    assert lg.keys[0] == lg.keys[1] != lg.keys[2]


def test_parallel_tool_calls_have_keys_of_their_own(lg):
    from langchain_core.messages import AIMessage
    from langchain_core.tools import tool
    from langgraph.prebuilt import ToolNode

    tools = ToolNode([tool("pay", description="Pay.")(lambda: lg.note())])
    calls = [{"name": "pay", "id": each, "args": {}} for each in "ab"]
    lg.run(lg.graph(tools, lg.saver), {"messages": [AIMessage("", tool_calls=calls)]})
    assert len(set(lg.keys)) == 2


def test_where_a_crash_would_change_the_key_there_is_none(lg):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.func import entrypoint, task

    def direct(_):
        lg.note()

    def through_a_task(_):
        task(direct)(None).result()

    unstable = [
        ("outlives the process", lg.graph(direct, InMemorySaver())),
        ("@entrypoint", entrypoint(lg.saver)(direct)),
        ("@task", entrypoint(lg.saver)(through_a_task)),
    ]
    for cause, graph in unstable:
        with pytest.raises(NoStableKey, match=cause):
            lg.run(graph, {"messages": []})


def test_a_subgraph_without_checkpoints_gets_no_key(lg):
    # The adapter cannot see this case. It rests on LangGraph, which fails here before any node.
    with pytest.raises(AttributeError):
        lg.run(lg.graph(lg.graph(lg.note, False), lg.saver), {"messages": []})
    assert lg.keys == []
