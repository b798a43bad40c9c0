"""Webhooks arrive signed, in order and at least once, whatever fails on the way."""

import base64
import hmac
import json
import time
from email.utils import formatdate
from itertools import groupby

import pytest

from gateway.config.load import ConfigError, load
from tests.support.deployment import problem
from tests.support.tool import DROP, Say, Tool
from tests.support.waiting import until

SECRETS = [bytes([n]) * 32 for n in (1, 2)]
OLD, NEW = (f"whsec_{base64.b64encode(secret).decode()}" for secret in SECRETS)

CONFIG = """
[tools.api]
url = "{tool}"

[webhooks.oncall]
url = "{receiver}/hook?token=hunter2"
secret = ["{old}", "${{NEW_SECRET}}"]
types = ["pending", "in_doubt"]
details = true
timeout_seconds = 2
backoff_seconds = 0.05
max_backoff_seconds = 0.2
"""


@pytest.fixture
def receiver():
    with Tool() as receiver:
        yield receiver
        receiver.unnamed.close()


@pytest.fixture
def hooked(deploy, tool, receiver):
    config = CONFIG.format(tool=tool.url, receiver=receiver.url, old=OLD)
    return deploy(config, environment={"NEW_SECRET": NEW}, lease_seconds=1)


def keys(heard):
    return [json.loads(seen.body)["data"]["details"]["key"] for seen in heard.effects]


def cursor(deployment):
    return deployment.operator.get("/v1/webhooks", deployment.replicas[-1])["webhooks"][0]


def test_deliveries_keep_their_order_through_errors_and_a_killed_replica(hooked, receiver, ledger):
    heard, agent = receiver.unnamed, hooked.caller(ledger, approve_over={"body.amount": 10})
    redirect = Say(302, headers={"Location": f"{receiver.url}/elsewhere"})
    heard.answers(Say(500), DROP, redirect, Say(204, b""), heard.gate(), Say())
    ledger.answers(Say(), DROP)
    for key, amount in (("a", 11), ("fine", 1), ("b", 1), ("c", 12)):
        agent.call("api/pay", key, {"amount": amount})
    heard.wait_for(5)
    hooked.replicas[0].kill()
    hooked.start(2)
    until(lambda: "c" in keys(heard) and cursor(hooked)["behind"] == 0)

    assert keys(heard)[:6] == ["a", "a", "a", "a", "b", "b"]
    assert [key for key, _ in groupby(keys(heard))] == ["a", "b", "c"]
    assert len({seen.headers["webhook-id"] for seen in heard.effects}) == 3
    assert (heard.reads, {seen.target for seen in heard.effects}) == ([], {"/hook?token=hunter2"})
    assert json.loads(heard.effects[4].body)["type"] == "receipt.in_doubt"
    for seen in heard.effects:
        signed = "{webhook-id}.{webhook-timestamp}.".format_map(seen.headers).encode() + seen.body
        digests = (base64.b64encode(hmac.digest(secret, signed, "sha256")) for secret in SECRETS)
        assert seen.headers["webhook-signature"].split() == [f"v1,{d.decode()}" for d in digests]


def test_an_operator_sees_what_is_stuck_and_can_skip_or_repeat_it(hooked, receiver, ledger):
    heard, agent = receiver.unnamed, hooked.caller(ledger, approve_over={"body.amount": 0})
    heard.answers(lambda seen: Say(500 if b'"poison"' in seen.body else 200))
    for key in ("poison", "next"):
        agent.call("api/pay", key, {"amount": 1})
    until(lambda: cursor(hooked)["failures"] >= 2)
    index = json.loads(heard.effects[0].body)["data"]["index"]
    assert f"receipt {index}: " in cursor(hooked)["last_error"]
    assert set(keys(heard)) == {"poison"}
    move = "/v1/webhooks/oncall/move"
    assert problem(agent.request("POST", move, json={"after": index})) == (403, "denied")
    assert hooked.operator.request("POST", move, json={"after": 99}).status_code == 400

    hooked.operator.post(move, after=index, reason="The receiver cannot take it")
    until(lambda: cursor(hooked)["after"] > index)
    del hooked.environment["NEW_SECRET"]  # only a server needs it
    hooked.cli("webhooks", "move", "oncall", "--after", index)
    until(lambda: keys(heard).count("next") >= 2)
    assert "hunter2" not in hooked.replicas[0].log


def logged(deployment, kind):
    return deployment.operator.get("/v1/receipts", type=kind)["receipts"]


def test_only_what_is_refused_for_good_is_skipped_and_it_can_be_sent_again(
    hooked, receiver, ledger
):
    heard, agent = receiver.unnamed, hooked.caller(ledger, approve_over={"body.amount": 0})
    accepted, refusing = [], {"a", "b", "c"}

    def answer(seen):
        if (key := json.loads(seen.body)["data"]["details"]["key"]) in refusing:
            return Say(400)
        accepted.append(key)
        return Say(200)

    def ask(*names):
        for key in names:
            agent.call("api/pay", key, {"amount": 1})

    # It refuses everything, and is mended just as the last message is tried ahead of the others.
    def mended_at_last(seen):
        if b'"key":"c"' in seen.body and keys(heard).count("c") == 2:
            refusing.clear()
        return answer(seen)

    heard.answers(mended_at_last)
    ask("a", "b", "c")
    until(lambda: len(accepted) == 3 and cursor(hooked)["behind"] == 0)
    assert (accepted, cursor(hooked)["skipped"]) == (["c", "a", "b"], 0)

    refusing |= {"bad", "worse"}
    ask("bad", "worse", "d", "e")
    until(lambda: "e" in accepted and len(logged(hooked, "webhook_skipped")) == 2)
    assert accepted[3:] == ["d", "e"]
    bad, worse = (each["index"] for each in logged(hooked, "pending")[3:5])
    on_record = [
        (e["webhook"], e["receipt"], e["status"]) for e in logged(hooked, "webhook_skipped")
    ]
    assert on_record == [("oncall", bad, 400), ("oncall", worse, 400)]
    listed = hooked.cli("webhooks", "list")
    assert f"oncall skipped receipt {bad}: HTTP 400" in listed.stdout + listed.stderr
    assert f"skipped receipt {worse}," in hooked.replicas[0].log
    scrape = hooked.operator.request("GET", "/metrics").text
    assert 'effect_gateway_webhook_skipped{webhook="oncall"} 2' in scrape

    resend = "/v1/webhooks/oncall/resend"
    for index in (worse + 1, 2**70):
        assert problem(hooked.operator.request("POST", resend, json={"index": index}))[0] == 404
    refusing.remove("worse")
    hooked.cli("webhooks", "resend", "oncall", "--reason", "The receiver is mended")
    left = [{"index": bad, "error": "HTTP 400", "resend": False}]
    until(lambda: cursor(hooked)["latest_skipped"] == left)
    refusing.clear()
    heard.answers(Say(429), answer)
    assert hooked.operator.post(resend, index=bad) == {"receipts": 1}
    until(lambda: cursor(hooked)["skipped"] == 0 and len(logged(hooked, "webhook_resend")) == 2)
    assert accepted[5:] == ["worse", "bad"]

    hooked.cli("receipts", "export", "--output", "log.jsonl")
    hooked.cli(
        "receipts", "verify", "log.jsonl", "--key", hooked.cli("receipts", "key").stdout.strip()
    )


def test_a_skip_causes_no_other_and_a_receivers_pause_is_kept(deploy, tool, receiver, ledger):
    config = CONFIG.format(tool=tool.url, receiver=receiver.url, old=OLD)
    config = config.replace('"in_doubt"', '"webhook_skipped"')
    hooked, heard = deploy(config, environment={"NEW_SECRET": NEW}), receiver.unnamed
    agent = hooked.caller(ledger, approve_over={"body.amount": 0})
    heard.answers(lambda seen: Say(200 if b'"key":"good' in seen.body else 422))
    for key in ("bad", "good-1"):
        agent.call("api/pay", key, {"amount": 1})
    until(lambda: logged(hooked, "webhook_skipped"))
    agent.call("api/pay", "good-2", {"amount": 1})
    until(lambda: cursor(hooked)["skipped"] == 2 and cursor(hooked)["behind"] == 0)
    written = "select count(*) from effect_gateway.receipts where type = 'webhook_skipped'"
    assert hooked.sql(written) == [(1,)]

    # Moving back puts what was skipped ahead of the cursor again, and ends a pause.
    pause = "select extract(epoch from free_at - now()) from effect_gateway.webhook_cursors"
    for retry_after in ("900", formatdate(time.time() + 900, usegmt=True)):
        heard.answers(Say(429, headers={"Retry-After": retry_after}))
        before = len(heard)
        hooked.operator.post("/v1/webhooks/oncall/move", after=-1)
        until(lambda: cursor(hooked)["retry_at"])
        assert 600 < hooked.sql(pause)[0][0] <= 900
        assert (len(heard), cursor(hooked)["skipped"]) == (before + 1, 0)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('secret = "hunter2"', "a secret is whsec_"),
        (f'secret = "{OLD}"\ntypes = "doubt"', "'in_doubt'"),
        ("", "secret: give one"),
        ('approvers = "hr, finance"', "name one group"),
        (f'secret = "{OLD}"\nfields = "body.amount"', "only format"),
        ('format = "slak"', "'slack'"),
        ('format = "slack"', "server.public_url: webhooks.a links"),
        ('format = "slack"\nfields = "amount"', "body.amount"),
        (f'format = "slack"\nfields = {["body.a"] * 21}', "at most 20"),
    ],
)
def test_a_bad_webhook_is_refused_without_showing_its_secret(tmp_path, line, cause):
    path = tmp_path / "gateway.toml"
    path.write_text(f'[webhooks.a]\nurl = "http://127.0.0.1/hunter2"\n{line}')
    with pytest.raises(ConfigError, match=cause) as raised:
        load(path)
    assert "hunter2" not in str(raised.value)
