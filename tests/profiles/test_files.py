"""A profile's file: its faults, what it makes of calls and answers, and a change to it."""

import asyncio
import json
import re
import signal

import pytest

from gateway.check.sample import unrecorded
from gateway.config import profiles
from gateway.config.load import ConfigError, load
from gateway.engine.understand import understand
from gateway.model.answers.classifier import classify
from gateway.model.call import Identity
from gateway.model.messages import Answer, Request
from gateway.model.problems import Problem
from tests import ROOT
from tests.profiles.conftest import PAGE
from tests.support.tool import DROP, Say
from tests.support.waiting import until

EXAMPLE = next(each for each in re.findall(r"```toml\n(.*?)```", PAGE, re.S) if "[calls." in each)
JSON = ("content-type", "application/json")


def configured(folder, profile, more="", url="https://a.example"):
    """`profile` is a shipped one's name, or the text of a file."""
    if not profile.isalpha():
        (folder / "acme.toml").write_text(profile)
        profile = "acme.toml"
    (folder / "gateway.toml").write_text(f'[tools.t]\nurl = "{url}"\nprofile = "{profile}"\n{more}')
    return load(folder / "gateway.toml")


def call_of(config, path, body=b"{}", headers=(JSON,)):
    request = Request("POST", path, "", headers, body)
    return asyncio.run(understand(config, Identity("a", "b"), "t", request, ["k"]))


def to_sqs(config, target, **body):
    headers = (("content-type", "application/x-amz-json-1.0"), ("x-amz-target", target))
    return call_of(config, "/", json.dumps(body).encode(), headers)


@pytest.mark.parametrize("name", profiles.shipped())
def test_a_shipped_profile_is_documented_and_works_as_a_users_copy(tmp_path, name):
    text = (ROOT / f"gateway/config/profiles/{name}.toml").read_text()
    assert (
        configured(tmp_path, text).tools["t"].terms == configured(tmp_path, name).tools["t"].terms
    )
    assert f"| `{name}` |" in PAGE


def test_the_page_names_every_key():
    schema = profiles.Profile.model_json_schema()
    sections = [schema["$defs"][name] for name in ("Calls", "EventDialect", "SdkErrors", "Undone")]
    keys = {key for section in (schema, *sections) for key in section["properties"]}
    assert {key for key in keys if not re.search(rf"`(\[|\w+\.)*{key}\b", PAGE)} == set()


@pytest.mark.parametrize(
    ("profile", "said"),
    [
        ("Strype", "tools.t.profile: unknown profile; did you mean stripe?"),
        ("# nothing", "acme.toml is empty"),
        ("recovery = resend", "acme.toml is not valid TOML"),
        ('url = "https://elsewhere.example"', "acme.toml: url: unknown key"),
        ('mode = "observe"', "mode: unknown key"),
        ('[operations.a]\nmatch = "POST /a"\nmode = "observe"', "only gateway.toml sets it"),
        ('replay_heder = "x"', "replay_heder: unknown key; did you mean replay_header?"),
        ('[[rules]]\nfailed_when = "body.ok == false"', "rules.0.failed_when: 'false' is not"),
        ('calls.a = { method = "POST", recovery = "resend" }', "calls.a.dedup_window_seconds: "),
        ('calls.a = { method = "POST", effect = false }', "calls.a.effect: say which calls"),
        ('calls.a = { method = "POST", path = "POST /a" }', "calls.a.path.0: write a path without"),
        ("events.last_types = '('", "events.last_types: not a regular expression"),
        ("errors.body = '{\"code\": 1}'", "errors.body: every problem has the member code"),
        ('errors.body = \'{"a": "{text}"}\'', "errors.body: {text} is not"),
        ("errors.status_by_code.denied = 200", "errors.status_by_code.denied: "),
        ("errors.status_by_code.refused = 400", "refused: not the code of a problem"),
    ],
)
def test_a_fault_is_named_with_its_file_and_key(tmp_path, profile, said):
    with pytest.raises(ConfigError, match=re.escape(said)):
        configured(tmp_path, profile)


@pytest.mark.parametrize(
    ("url", "path", "is_read"),
    [
        ("", "/v2/orders/search", True),
        ("/v2", "/orders/search", True),
        ("/sandbox/", "/v2/orders/search", True),
        ("", "/v2/jobs/7", True),
        ("", "/v2/jobs/7:cancel", False),
        ("", "/v2/jobs/7%2Fcancel", False),
        ("", "/v2/orders/SEARCH", False),
        ("", "/v2/orders/s%65arch", False),
        ("", "/v2/orders/search/", False),
        ("", "/v2/orders/search/pay", False),
        ("", "/v2/orders/searches", False),
        ("", "/v2//orders/search", False),
        ("", "/orders/search", False),
        ("", "/pay/v2/orders/search", False),
        ("", "/pay;/v2/orders/search", False),
        ("", "/pay%3F/v2/orders/search", False),
    ],
)
def test_a_post_is_a_read_only_in_the_profiles_own_spelling(tmp_path, url, path, is_read):
    profile = 'calls.a = { method = "POST", path = ["/v2/orders/search", "/v2/jobs/{id}"], '
    config = configured(tmp_path, profile + "effect = false }", url=f"https://a.example{url}")
    call = call_of(config, path)
    assert (call.is_read, call.action) == (is_read, "t.get" if is_read else "t.post")


def test_a_read_is_not_chosen_by_a_field_that_the_tool_could_read_otherwise(tmp_path):
    profile = """calls.a = { method = "post", when = "body.do == 'list'", effect = false }"""
    config = configured(tmp_path, profile)
    form = (("content-type", "application/x-www-form-urlencoded"),)
    assert call_of(config, "/", b"do=list", form).is_read
    assert not call_of(config, "/", b"do=drop", form).is_read
    for path, body, headers in (
        ("/", b"do=list&do=drop", form),
        ("/", b'{"do":"list","Do":"drop"}', (JSON,)),
    ):
        with pytest.raises(Problem):
            call_of(config, path, body, headers)


def test_the_tools_own_operations_and_settings_come_before_the_profiles(tmp_path):
    send, fifo = "AmazonSQS.SendMessage", {"QueueUrl": "https://a.example/1/q.fifo", "Id": "7"}
    by_name = to_sqs(
        configured(tmp_path, "sqs", 'operations.SendMessage.key = "body.Id"'), send, **fifo
    )
    assert (by_name.action, by_name.intent.key, by_name.terms.recovery) == (
        "t.SendMessage",
        'SendMessage:["7"]',
        "resend",
    )
    for own in ("", f"""operations.own.when = "headers.\\"x-amz-target\\" == '{send}'" """):
        config = configured(tmp_path, "sqs", f'operations.own.match = "POST /"\n{own}')
        call = to_sqs(config, send, **fifo)
        assert (call.action, call.terms.key_field) == ("t.own", "body.MessageDeduplicationId")

    renamed = 'operations.own.match = "POST /tickets"'
    body = b'{"reference": "7"}'
    assert call_of(configured(tmp_path, EXAMPLE, renamed), "/tickets", body).terms.probe
    careful = configured(tmp_path, EXAMPLE, 'recovery = "none"')
    assert {call_of(careful, path, body).terms.recovery for path in ("/tickets", "/orders")} == {
        "none"
    }


SPOT = {"message": "x", "locations": [{"line": 1, "column": 1}]}


@pytest.mark.parametrize(
    ("name", "status", "body", "state"),
    [
        ("graphql", 200, {"data": {"a": None}}, "succeeded"),
        ("graphql", 200, {"errors": [SPOT]}, "failed"),
        ("graphql", 400, {"errors": [SPOT]}, "failed"),
        ("graphql", 403, {"errors": [SPOT]}, "released"),
        ("graphql", 200, {"errors": [{"message": "Timed out"}]}, "in_doubt"),
        ("graphql", 200, {"errors": [SPOT, SPOT | {"path": ["a"]}]}, "in_doubt"),
        ("graphql", 200, {"data": None, "errors": [SPOT]}, "in_doubt"),
        ("graphql", 403, {"data": None, "errors": [SPOT | {"path": ["a"]}]}, "in_doubt"),
        ("graphql", 200, {}, "in_doubt"),
        ("graphql", 200, b"<html>", "in_doubt"),
        ("graphql", 429, b"<html>", "released"),
        ("slack", 200, {"ok": False, "error": "something_new"}, "in_doubt"),
        ("slack", 200, {"channel": "C1"}, "in_doubt"),
        ("slack", 429, b"<html>", "released"),
        ("sqs", 400, {"__type": "com.amazonaws.sqs#RequestThrottled"}, "released"),
        ("sqs", 400, {"__type": "com.amazonaws.sqs#QueueDoesNotExist"}, "failed"),
        ("sqs", 200, {"Successful": [{}], "Failed": []}, "succeeded"),
        ("sqs", 200, {"Successful": [], "Failed": [{"SenderFault": True}]}, "failed"),
        ("sqs", 200, {"Failed": [{"SenderFault": True}, {"SenderFault": False}]}, "in_doubt"),
    ],
)
def test_what_an_answer_proves(tmp_path, name, status, body, state):
    config = configured(tmp_path, name)
    if name == "sqs":
        call = to_sqs(config, "AmazonSQS.SendMessageBatch")
    else:
        call = call_of(config, "/", b'{"query": "mutation { a }"}')
    is_page = isinstance(body, bytes)
    answer = (
        Answer(status, (), body) if is_page else Answer(status, (JSON,), json.dumps(body).encode())
    )
    assert classify(unrecorded(call), call.terms.rules, answer).state == state


def test_an_effect_recovers_by_the_profile_that_it_was_accepted_under(deploy, tool, ledger):
    deployment = deploy("", replicas=0)
    file = deployment.folder / "acme.toml"
    file.write_text(EXAMPLE)
    deployment.configure(f'[tools.acme]\nurl = "{tool.url}"\nprofile = "acme.toml"')
    (first,) = deployment.start()
    agent = deployment.caller(ledger)
    assert "effect-id" not in agent.call("acme/orders/search", None, {}).headers
    ledger.answers(gate := ledger.gate(DROP), Say(200, {"state": "done"}))
    agent.begin("acme/orders", None, {"request_id": "k"})
    ledger.wait_for(2)
    first.signal(signal.SIGTERM)
    until(lambda: not first.ready())
    gate.open()
    first.process.wait(60)
    assert len(ledger) == 2

    file.write_text('key_field = "body.other"\nin_doubt_when = "body.state"')
    (second,) = deployment.start()
    effect = agent.wait_for("succeeded", via=second)
    _, lost, resent = ledger.effects
    assert lost.body == resent.body and json.loads(lost.body) == {
        "request_id": effect["upstream_key"]
    }
    assert agent.call("acme/orders", "new", {}, via=second).json()["code"] == "outcome_unknown"
