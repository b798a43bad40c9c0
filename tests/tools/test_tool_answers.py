"""What a tool's answer proves, what reaches the tool, and what comes back."""

import gzip
import ssl

import pytest
import trustme

from tests.conftest import SECRET
from tests.support.deployment import history, problem, replayed
from tests.support.tool import DROP, Say, Tool


@pytest.mark.parametrize(
    ("status", "state"),
    [(200, "succeeded"), (202, "succeeded"), (300, "failed"), (402, "failed")],
)
def test_a_final_answer_is_stored_and_no_redirect_is_followed(agent, ledger, status, state):
    ledger.answers(Say(status, headers={"Location": "/elsewhere"}))
    first, second = agent.call("api/t"), agent.call("api/t")
    assert problem(first) == problem(second) == (status, None)
    assert (second.headers["effect-state"], second.content) == (state, first.content)
    assert (len(ledger), ledger.reads) == (1, [])


def test_an_answer_without_content_is_replayed_without_content(agent, ledger):
    ledger.answers(Say(204, b""))
    assert [agent.call("api/t", method="DELETE").status_code for _ in range(2)] == [204, 204]
    assert len(ledger) == 1


@pytest.mark.parametrize("status", [301, 307, 308, 401, 403, 408, 421, 423, 425, 429])
def test_an_answer_that_means_not_now_releases_the_key(agent, ledger, status):
    ledger.answers(Say(status, headers={"Retry-After": "7"}), Say(201))
    first = agent.call("api/t", json={"n": 1})
    assert problem(first) == (status, None)
    assert (first.headers["effect-state"], first.headers["retry-after"]) == ("released", "7")
    assert problem(agent.call("api/t", json={"n": 2})) == (422, "payload_mismatch")
    second = agent.call("api/t", json={"n": 1})
    assert (second.status_code, replayed(second)) == (201, False)
    assert history(agent.effect())[-2:] == ["admitted", "succeeded"]
    assert len({seen.headers["idempotency-key"] for seen in ledger.effects}) == 1


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_a_dropped_connection_leaves_doubt_and_is_never_sent_again(agent, ledger, method):
    ledger.answers(Say(), DROP, Say())
    agent.call("api/t", "warms the connection", method=method)
    answers = [agent.call("api/t", method=method) for _ in range(4)]
    assert {problem(answer) for answer in answers} == {(502, "outcome_unknown")}
    assert answers[0].json()["next"] == "await_resolution"
    assert "new key" in answers[0].json()["detail"]
    assert (agent.effect()["state"], agent.effect()["grounds"]) == ("in_doubt", "connection_lost")
    assert len(ledger) == 2


def test_a_refused_connection_can_be_retried(agent):
    for attempt in (1, 2):
        answer = agent.call("gone/t")
        assert problem(answer) == (503, "tool_unreachable")
        assert (answer.json()["state"], agent.effect()["attempt"]) == ("released", attempt)


@pytest.mark.parametrize("status", [500, 503, 504])
def test_a_server_error_leaves_doubt_with_its_evidence(agent, ledger, status):
    ledger.answers(Say(status, b"upstream timed out " * 1000))
    for answer in (agent.call("api/t"), agent.call("api/t")):
        assert problem(answer) == (502, "outcome_unknown")
        assert (answer.json()["state"], answer.json()["tool_status"]) == ("in_doubt", status)
        assert answer.json()["tool_answer"].startswith("upstream timed out")
    assert len(ledger) == 1


def test_a_timeout_leaves_doubt(agent, ledger):
    ledger.holds()
    assert problem(agent.call("hasty/t")) == (502, "outcome_unknown")
    assert agent.effect()["grounds"] == "timeout"


def test_an_answer_cut_short_is_not_stored_as_whole(agent, ledger):
    ledger.answers(Say(200, b"half", declared_length=100))
    answer = agent.call("api/t")
    assert problem(answer) == (502, "outcome_unknown")
    assert (answer.json()["tool_status"], answer.json()["tool_answer"]) == (200, "half")


@pytest.mark.parametrize("status", [301, 307, 308])
def test_no_client_can_follow_a_redirect_that_would_repeat_the_call(agent, ledger, tool, status):
    ledger.answers(Say(status, headers={"Location": f"{tool.url}/t"}))
    for _ in range(2):
        answer = agent.call("api/t/", method="PUT", follow_redirects=False)
        assert (answer.status_code, answer.has_redirect_location) == (status, False)
        assert answer.headers["effect-location"] == f"{tool.url}/t"


def test_secrets_are_found_in_the_url_and_as_pages_escape_them(deploy, tool, ledger):
    headers = 'headers = { X-Signed = "${KEY}", X-Stage = "production" }'
    environment = {"KEY": "sk/live+1", "BOT": "bot-secret"}
    agent = deploy(
        f'[tools.api]\nurl = "{tool.url}/${{BOT}}"\n{headers}', environment=environment
    ).caller(ledger)
    ledger.answers_reads(Say(307, b"sk\\/live+1 sk%2Flive%2B1 /bot-secret production"))
    answer = agent.call("api/t", method="GET", headers={"Accept-Encoding": "deflate"})
    assert answer.text == "[redacted] [redacted] /[redacted] production"
    assert ledger.reads[0].headers["accept-encoding"] == "identity"


def test_a_tool_may_override_what_a_status_proves(deploy, tool, ledger):
    lists = "released_statuses = [503]\nsucceeded_statuses = [409]\nin_doubt_statuses = [202]"
    agent = deploy(f'[tools.api]\nurl = "{tool.url}"\nkey_header = "X-Request-Id"\n{lists}').caller(
        ledger
    )
    ledger.answers(Say(503), Say(409), Say(202))
    states = [agent.call("api/t", key).headers["effect-state"] for key in "abc"]
    assert states == ["released", "succeeded", "in_doubt"]
    assert ledger.effects[0].headers["x-request-id"] == agent.effect("a")["upstream_key"]
    assert "idempotency-key" not in ledger.effects[0].headers


def test_cookies_and_forged_headers_do_not_come_back(agent, ledger):
    forged = {"Effect-State": "failed", "Effect-Problem": "denied", "Idempotent-Replayed": "true"}
    ledger.answers(Say(headers={"Set-Cookie": "session=1", "Location": "/t/1", **forged}))
    first, second = agent.call("api/t"), agent.call("api/t")
    for answer in (first, second):
        assert answer.headers["location"].endswith("/t/1")
        assert answer.headers["effect-state"] == "succeeded"
        assert not {"set-cookie", "effect-problem"} & answer.headers.keys()
    assert not replayed(first)
    agent.call("api/t", "next")
    assert "cookie" not in ledger.effects[1].headers


def test_the_tool_gets_its_own_credential_and_none_of_the_callers(agent, ledger):
    dropped = {
        "Cookie": "a=1",
        "X-Api-Key": agent.token,
        "X-HTTP-Method-Override": "DELETE",
        "X_HTTP_Method_Override": "DELETE",
        "X-Hop": "1",
        "Effect-State": "succeeded",
    }
    agent.call(
        "api/a%2Fb/c%20d?q=%2f+x", headers={**dropped, "Connection": "X-Hop", "X-Kept": "yes"}
    )
    (seen,) = ledger.effects
    assert seen.target == "/base/a%2Fb/c%20d?q=%2f+x"
    assert seen.headers.get_all("authorization") == [f"Bearer {SECRET}"]
    assert [name for name in dropped if name in seen.headers] == []
    assert (seen.headers["x-kept"], seen.headers["via"]) == ("yes", "1.1 effect-gateway")
    assert seen.headers["idempotency-key"] == agent.effect()["upstream_key"]


@pytest.mark.parametrize("status", [400, 401, 500])
def test_no_secret_is_stored_logged_or_shown(gateway, agent, ledger, status):
    def quote(seen):
        return Say(status, f"bad {seen.headers['authorization']}".encode())

    ledger.answers(quote)
    ledger.answers_reads(quote)
    for answer in (agent.call("api/t"), agent.call("api/t", method="GET")):
        assert "bad Bearer [redacted]" in answer.text
    tables = gateway.sql("select tablename from pg_tables where schemaname = 'effect_gateway'")
    rows = [gateway.sql(f"select t::text from effect_gateway.{name} t") for (name,) in tables]
    everything = repr(rows) + "".join(replica.log for replica in gateway.replicas)
    assert b"[redacted]".hex() in everything
    for secret in (SECRET, agent.token):
        assert secret not in everything
        assert secret.encode().hex() not in everything


def test_an_answer_over_the_limit_reaches_the_first_caller_and_never_runs_again(agent, ledger):
    large = bytes(range(256)) * 12_000
    ledger.answers(Say(200, large))
    first, second = agent.call("api/t"), agent.call("api/t")
    assert (first.content, first.headers["effect-state"]) == (large, "succeeded")
    assert problem(second) == (410, "result_unavailable")
    assert second.json()["state"] == "succeeded"
    assert len(ledger) == 1


@pytest.mark.parametrize("size", [10, 900_000])
def test_binary_bodies_are_stored_and_replayed_intact(agent, ledger, size):
    binary = (bytes(range(256)) * 4000)[:size]
    ledger.answers(Say(200, binary, {"Content-Type": "application/octet-stream"}))
    answers = [agent.call("api/t", json={"text": "a\0b"}) for _ in range(2)]
    assert [answer.content for answer in answers] == [binary, binary]
    assert [seen.body for seen in ledger.effects] == [b'{"text":"a\\u0000b"}']


@pytest.mark.parametrize("members", [[b"small"], [b"large" * 1_000_000], [b"two ", b"members"]])
def test_a_gzip_answer_is_replayed_to_clients_with_and_without_gzip(agent, ledger, members):
    coded = b"".join(map(gzip.compress, members))
    ledger.answers(Say(200, coded, {"Content-Encoding": "gzip"}))
    able = agent.call("api/t", headers={"Accept-Encoding": "br, gzip;q=0.5"})
    assert (able.headers["content-encoding"], able.headers["content-length"]) == (
        "gzip",
        str(len(coded)),
    )
    for accepted in ("identity", "gzip;q=0"):
        unable = agent.call("api/t", headers={"Accept-Encoding": accepted})
        assert (unable.content, unable.headers.get("content-encoding")) == (b"".join(members), None)
    assert len(ledger) == 1


def test_reads_pass_through_with_no_key_and_nothing_stored(agent, ledger):
    large = b"x" * 3_000_000
    ledger.answers_reads(Say(200, large), Say(200, b"12345"), Say(404, b"none"), DROP)
    assert agent.call("api/t", None, method="GET").content == large
    head = agent.call("api/t", None, method="HEAD")
    assert (head.status_code, head.headers["content-length"]) == (200, "5")
    assert problem(agent.call("api/t", None, method="GET")) == (404, None)
    assert problem(agent.call("api/t", None, method="GET")) == (503, "tool_unreachable")
    ledger.answers_reads(Say(999))
    assert problem(agent.call("api/t", None, method="GET")) == (503, "tool_unreachable")
    assert len(ledger.reads) == 5
    assert agent.get("/v1/effects")["effects"] == []


def test_an_operation_says_whether_it_is_an_effect(agent, ledger):
    searches = [agent.call("api/search", None, {"q": "x"}) for _ in range(2)]
    assert searches[0].content != searches[1].content
    assert problem(agent.call("api/unsubscribe", None, method="GET")) == (400, "key_missing")
    assert [replayed(agent.call("api/unsubscribe", method="GET")) for _ in range(2)] == [
        False,
        True,
    ]
    assert (len(ledger.effects), len(ledger.reads)) == (2, 1)


def test_tls_to_a_tool_needs_a_trusted_certificate(deploy, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Tool(context) as tool:
        agent = deploy(f"""
            [tools.trusted]
            url = "{tool.url}"
            ca_file = "{tmp_path / "ca.pem"}"
            [tools.unknown]
            url = "{tool.url}"
        """).caller()
        assert agent.call("trusted/t").status_code == 201
        refused = agent.call("unknown/t")
    assert problem(refused) == (503, "tool_unreachable")
    assert "ca_file" in refused.json()["detail"]
    assert len(tool.unnamed) == 1
