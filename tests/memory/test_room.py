"""What is refused for want of room, and what waits for it."""

import json
import socket
import time
from contextlib import ExitStack

import pytest

from gateway.model import memory
from gateway.model.problems import Problem
from tests.support.deployment import history, problem, replayed
from tests.support.tool import Say
from tests.support.waiting import until

MIB = 2**20
TOOLS = """
[limits]
request_seconds = {request_seconds}
[tools.api]
url = "{url}"
max_buffered_bytes = 10485760
timeout_seconds = {timeout_seconds}
[tools.mcp]
kind = "mcp"
url = "{url}"
"""


def send_head(sockets, deployment, agent, path, *lines):
    connection = sockets.enter_context(socket.socket())
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", deployment.replicas[0].port))
    head = [f"POST {path} HTTP/1.1", "Host: x", f"Authorization: Bearer {agent.token}", *lines]
    connection.sendall("\r\n".join([*head, "", ""]).encode())
    return connection


@pytest.fixture
def sockets():
    with ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("path", ["/tools/api/t", "/mcp/mcp"])
def test_a_revoked_token_is_refused_before_its_body_is_read(deploy, tool, sockets, path):
    deployment = deploy(TOOLS.format(url=tool.url, request_seconds=300, timeout_seconds=30))
    agent = deployment.caller()
    deployment.operator.post(f"/v1/callers/{agent.name}/revoke")
    declared = send_head(sockets, deployment, agent, path, f"Content-Length: {8 * MIB}")
    chunked = send_head(sockets, deployment, agent, path, "Transfer-Encoding: chunked")
    chunked.sendall(b"10000\r\n" + b"x" * 0x10000)
    assert [each.recv(12) for each in (declared, chunked)] == [b"HTTP/1.1 401"] * 2
    rules = "select distinct facts->>'rule' from effect_gateway.receipts where type = 'denied'"
    assert deployment.sql(rules) == [("gateway.caller_revoked",)]


def fill(sockets, deployment, agent, ledger):
    """Two clients that do not read their answers take all the room."""
    ledger.answers(Say(200, b"x" * (9 * MIB)))
    lines = [(f"X-Test: {ledger.name}", f"Idempotency-Key: deaf {n}") for n in range(2)]
    deaf = [send_head(sockets, deployment, agent, "/tools/api/t", *each) for each in lines]
    assert [each.recv(12) for each in deaf] == [b"HTTP/1.1 200"] * 2
    return deaf


def test_an_answer_waits_for_room_past_its_timeout_and_is_never_in_doubt(
    deploy, tool, ledger, sockets
):
    tools = TOOLS.format(url=tool.url, request_seconds=300, timeout_seconds=4)
    deployment = deploy(tools, lease_seconds=3, database_timeout_seconds=3)
    agent = deployment.caller(ledger)
    deaf = fill(sockets, deployment, agent, ledger)
    waiting = agent.begin("api/t")
    ledger.wait_for(3)
    # Long enough for recovery, and for the request itself, to have given it up.
    postponed = "select deadline > created_at + '9 s' from effect_gateway.effects where key = 'k'"
    until(lambda: waiting.done() or deployment.sql(postponed)[0][0])
    assert problem(agent.call("api/t", "deaf 0")) == (503, "unavailable")
    for each in deaf:
        each.close()
    assert len(waiting.result().content) == 9 * MIB
    assert history(agent.effect()) == ["admitted", "succeeded"] and len(ledger) == 3
    assert replayed(until(lambda: (again := agent.call("api/t", "deaf 0")).is_success and again))


def test_a_client_that_reads_slowly_gives_way_to_waiting_answers(deploy, tool, ledger, sockets):
    deployment = deploy(TOOLS.format(url=tool.url, request_seconds=3, timeout_seconds=60))
    slow = fill(sockets, deployment, deployment.caller(ledger), ledger)
    waiting, received = deployment.caller(ledger).begin("api/t"), 0
    while not waiting.done():
        received += sum(len(each.recv(4096)) for each in slow)
        time.sleep(0.02)
    assert len(waiting.result().content) == 9 * MIB and received < 9 * MIB


def test_one_callers_stalled_bodies_leave_the_api_to_others(gateway, sockets):
    idler, agent = gateway.caller(), gateway.caller()
    body = {"tool": "api", "key": "k", "reason": None}
    padded = json.dumps(body).encode() + b" " * 200_000
    for _ in range(100):
        send_head(sockets, gateway, idler, "/v1/effects/cancel", "Content-Length: 250000")
    until(lambda: idler.request("POST", "/v1/effects/cancel", content=padded).status_code == 503)
    assert agent.request("POST", "/v1/effects/cancel", content=padded).status_code == 200


def test_a_body_of_too_many_values_is_refused(agent, ledger):
    body = b"[" + b"1," * 1_100_000 + b"1]"
    refused = agent.call("api/t", content=body, headers={"Content-Type": "application/json"})
    assert problem(refused) == (413, "too_large") and "1048576 JSON values" in refused.text
    assert len(ledger) == 0


def test_commas_in_strings_are_no_values():
    commas = b"," * 1_000_001
    for harmless in (b'["%b"]' % commas, b'["\\"%b\\\\"]' % commas):
        memory.refuse_too_many_values(harmless, 10**7)
    with pytest.raises(Problem):
        memory.refuse_too_many_values(b'["\\\\"%b""]' % commas, 10**7)
    memory.refuse_too_many_values(commas, 2 * 10**7)
