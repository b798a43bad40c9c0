"""What is refused for want of room, and what waits for it."""

import json
import socket
from contextlib import ExitStack

import pytest

from gateway.model.problems import Problem
from gateway.model.request.content import refuse_too_many_values
from tests.support.deployment import Deployment, history, problem, replayed
from tests.support.tool import Say
from tests.support.waiting import until
from tests.web.mcp.support import Raw

MIB = 2**20
TOOLS = """
[limits]
request_seconds = 300
[tools.api]
url = "{url}"
max_buffered_bytes = 10485760
timeout_seconds = 4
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
def test_a_revoked_token_is_refused_before_its_body_is_read(site, sockets, path):
    agent = site.caller()
    site.operator.post(f"/v1/callers/{agent.name}/revoke")
    declared = send_head(sockets, site, agent, path, f"Content-Length: {8 * MIB}")
    chunked = send_head(sockets, site, agent, path, "Transfer-Encoding: chunked")
    chunked.sendall(b"10000\r\n" + b"x" * 0x10000)
    assert [each.recv(12) for each in (declared, chunked)] == [b"HTTP/1.1 401"] * 2
    rules = "select distinct facts->>'rule' from effect_gateway.receipts where type = 'denied'"
    assert site.sql(rules) == [("gateway.caller_revoked",)]


@pytest.fixture(scope="module")
def site(tmp_path_factory, new_database, tool):
    folder, tools = tmp_path_factory.mktemp("room"), TOOLS.format(url=tool.url)
    with Deployment(
        folder, new_database(), tools, lease_seconds=3, database_timeout_seconds=3
    ) as site:
        site.start()
        yield site
        site.check_logs()


def test_an_answer_waits_for_room_past_its_timeout_and_is_never_in_doubt(site, ledger, sockets):
    agent = site.caller(ledger)
    # Two uploads that never come take all the room, once they are told to go on.
    expecting = (f"Content-Length: {9 * MIB}", "Expect: 100-continue")
    stalled = [send_head(sockets, site, site.caller(), "/tools/api/t", *expecting) for _ in "12"]
    assert [each.recv(12) for each in stalled] == [b"HTTP/1.1 100"] * 2
    ledger.answers(Say(200, b"x" * (8 * MIB)))
    waiting = agent.begin("api/t")
    ledger.wait_for(1)
    # Long enough for recovery, and for the request itself, to have given it up.
    postponed = "select bool_or(deadline > created_at + '9 s') from effect_gateway.effects"
    until(lambda: waiting.done() or site.sql(postponed)[0][0])
    assert not waiting.done()
    assert problem(agent.call("api/t", "more", content=b"x" * MIB)) == (503, "unavailable")
    for each in stalled:
        each.close()
    assert len(waiting.result().content) == 8 * MIB
    assert history(agent.effect()) == ["admitted", "succeeded"] and len(ledger) == 1


def test_a_client_that_does_not_read_gives_way_and_can_ask_again(site, ledger, sockets):
    idler = site.caller(ledger)
    ledger.answers(Say(200, b"x" * (8 * MIB)))
    lines = [(f"X-Test: {ledger.name}", f"Idempotency-Key: deaf {n}") for n in range(2)]
    deaf = [send_head(sockets, site, idler, "/tools/api/t", *each) for each in lines]
    assert [each.recv(12) for each in deaf] == [b"HTTP/1.1 200"] * 2
    assert len(site.caller(ledger).call("api/t").content) == 8 * MIB
    assert "did not read its answer" in site.replicas[0].log
    sockets.close()
    for key in ("deaf 0", "deaf 1"):
        again = until(lambda key=key: (answer := idler.call("api/t", key)).is_success and answer)
        assert replayed(again) and len(again.content) == 8 * MIB


def test_an_id_that_a_refusal_would_repeat_is_bounded(site):
    refused = Raw(site.caller(), "mcp").send({"jsonrpc": "2.0", "id": "x" * MIB, "method": "no"})
    assert refused.status_code == 400 and len(refused.content) < 1000


def test_one_callers_stalled_bodies_leave_the_api_to_others(site, sockets):
    idler, agent = site.caller(), site.caller()
    body = {"tool": "api", "key": "k", "reason": None}
    padded = json.dumps(body).encode() + b" " * 200_000

    def is_full():
        # Some each time, since a whole request may hold the room that a stalled one then lacks.
        for _ in range(10):
            send_head(sockets, site, idler, "/v1/effects/cancel", "Content-Length: 250000")
        return idler.request("POST", "/v1/effects/cancel", content=padded).status_code == 503

    for _ in range(100):
        send_head(sockets, site, idler, "/v1/effects/cancel", "Content-Length: 250000")
    until(is_full)
    assert agent.request("POST", "/v1/effects/cancel", content=padded).status_code == 200


def test_a_body_of_too_many_values_is_refused(site, ledger):
    agent = site.caller(ledger)
    body = b"[" + b"1," * 1_100_000 + b"1]"
    refused = agent.call("api/t", content=body, headers={"Content-Type": "application/json"})
    assert problem(refused) == (413, "too_large") and "1048576 JSON values" in refused.text
    assert len(ledger) == 0


def test_commas_in_strings_are_no_values():
    commas = b"," * 1_000_001
    for harmless in (b'["%b"]' % commas, b'["\\"%b\\\\"]' % commas):
        refuse_too_many_values(harmless, 10**7)
    with pytest.raises(Problem):
        refuse_too_many_values(b'["\\\\"%b""]' % commas, 10**7)
    refuse_too_many_values(commas, 2 * 10**7)
