"""One agent acts for many people, each named by a JWT."""

import json

import pytest

from effect_client import Client as GatewayClient
from tests.support.deployment import Client, Deployment, history, problem, replayed
from tests.support.issuer import AUDIENCE, Issuer
from tests.support.tool import DROP, Say
from tests.support.waiting import until
from tests.web.mcp.support import Raw

TOOLS = """
[oidc.corp]
issuer = "{issuer}"
audience = "{audience}"
caller_claim = "act.sub"

[tools.api]
url = "{url}"
[tools.api.operations.refund]
match = "POST /refunds"
key = "body.order"
[tools.api.operations.note]
match = "POST /notes"
key = "body.title"
key_scope = "user"

[tools.watched]
url = "{url}"
mode = "observe"

[tools.mail]
url = "{url}"
headers = {{ On-Behalf-Of = 'name="{{user}}"' }}
recovery = "resend"
dedup_window_seconds = 3600
backoff_seconds = 0.05

[tools.desk]
kind = "mcp"
url = "{url}"
headers = {{ On-Behalf-Of = "{{user}}" }}
"""


@pytest.fixture(scope="module")
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture(scope="module")
def office(tmp_path_factory, migrated_database, tool, issuer):
    tools = TOOLS.format(issuer=issuer.url, audience=AUDIENCE, url=tool.url)
    with Deployment(tmp_path_factory.mktemp("users"), migrated_database(), tools) as office:
        office.start()
        yield office
        office.check_logs()
        office.cli("receipts", "export", "-o", "all.jsonl")
        key = office.cli("receipts", "key").stdout.strip()
        office.cli("receipts", "verify", "all.jsonl", "--key", key)
        assert "@example.com" not in (office.folder / "all.jsonl").read_text()


@pytest.fixture
def acting(office, issuer, ledger):
    """Makes an agent, and gives it with the clients in which it acts for two people of its own."""

    def make(role="agent", names=("ann", "bob"), **grant):
        agent = office.caller(ledger, role=role, **grant)
        office.operator.post(f"/v1/callers/{agent.name}/link", issuer="corp", subject=agent.name)
        names = [f"{name}.{agent.name}@example.com" for name in names]
        tokens = {name: issuer.token(name, act={"sub": agent.name}) for name in names}
        return agent, *(Client(office, name, token, ledger) for name, token in tokens.items())

    return make


def test_two_users_with_one_key_and_body_are_two_effects(acting, ledger):
    agent, ann, bob = acting()
    first = [each.call("api/tasks", json={"a": 1}) for each in (ann, bob, agent)]
    again = [each.call("api/tasks", json={"a": 1}) for each in (ann, bob, agent)]
    assert len(ledger) == len({each.text for each in first}) == 3
    assert [each.text for each in again] == [each.text for each in first]
    assert len({each.headers["idempotency-key"] for each in ledger.effects}) == 3


def test_an_observed_tool_does_not_get_one_key_from_two_users(acting, ledger):
    _, ann, bob = acting()
    for each in (ann, ann, bob):
        each.call("watched/tasks")
    first, again, other = (each.headers["idempotency-key"] for each in ledger.effects)
    assert first == again != other


def test_nobody_sees_another_users_effects_receipts_or_proofs(acting, office):
    agent, ann, bob = acting()
    effect_id = ann.call("api/tasks").headers["effect-id"]
    until(lambda: len(ann.get("/v1/receipts")["receipts"]) == 2)
    index = ann.get("/v1/receipts")["receipts"][0]["index"]
    assert ann.effect()["user_name"] == ann.name
    record = "tool,key,state\napi,k,succeeded\n"
    assert ann.request("POST", "/v1/reconcile", content=record).json()["differences"] == 0
    for other in (bob, agent):
        assert other.effect() is None
        assert other.get("/v1/effects")["effects"] == []
        assert other.get("/v1/effects", user=ann.name)["effects"] == []
        assert not [each for each in other.get("/v1/receipts")["receipts"] if "effect_id" in each]
        for path in (
            f"effects/{effect_id}",
            f"effects/{effect_id}/proof",
            f"receipts/{index}/proof",
        ):
            assert ann.request("GET", f"/v1/{path}").status_code == 200
            assert other.request("GET", f"/v1/{path}").status_code == 404
        found = other.request("POST", "/v1/reconcile", content=record).json()
        assert (found["rows"][0]["effect_id"], found["unmentioned"]) == (None, [])


def test_an_operator_finds_a_key_with_or_without_its_user(acting, office):
    agent, ann, bob = acting()
    ids = [each.call("api/tasks").headers["effect-id"] for each in (bob, ann)]
    bob.call("api/refunds", "added", {"order": 1})

    def found(**where):
        return [e["id"] for e in office.operator.get("/v1/effects", **where)["effects"]]

    assert sorted(found(caller=agent.name, key="k")) == sorted(ids)
    assert found(key="k", user=ann.name) == found(user=ann.name) == ids[1:]
    assert len(found(caller=agent.name, key="added")) == 1
    (office.folder / "record.csv").write_text("tool,key,state\napi,k,succeeded\n")
    compare = ("reconcile", "record.csv", "--caller", agent.name)
    assert "Several users" in office.cli(*compare, status=1).stdout
    office.cli(*compare, "--user", ann.name)

    assert (
        "Name the user" in office.cli("effects", "cancel", agent.name, "api", "x", status=1).stderr
    )
    office.cli("effects", "cancel", agent.name, "api", "x", "--user", ann.name)
    assert problem(ann.call("api/tasks", "x"))[1] == "cancelled"
    assert bob.call("api/tasks", "x").status_code == 201


def test_a_business_key_is_one_for_all_users_and_its_answer_is_private(acting, ledger):
    _, ann, bob = acting()
    ledger.answers(Say(201, {"card": "4242"}))
    assert ann.call("api/refunds", "a", {"order": 7}).status_code == 201
    second = bob.call("api/refunds", "b", {"order": 7})
    assert (problem(second)[1], second.json()["state"]) == ("result_unavailable", "succeeded")
    assert "4242" not in second.text
    assert (bob.effect("b")["user_name"], bob.effect("b")["user_id"]) == (None, None)
    assert len(ledger) == 1
    cancel = {"tool": "api", "operation": "refund", "key": "8"}
    assert problem(bob.request("POST", "/v1/effects/cancel", json=cancel)) == (403, "denied")


def test_a_business_key_can_be_each_users_own(acting, ledger):
    _, ann, bob = acting()
    answers = [each.call("api/notes", None, {"title": "todo"}) for each in (ann, bob, bob)]
    assert (list(map(replayed, answers)), len(ledger)) == ([False, False, True], 2)
    found = bob.get("/v1/effects", tool="api", operation="note", key="todo")["effects"]
    assert [each["id"] for each in found] == [answers[1].headers["effect-id"]]


def test_a_budget_by_user_holds_beside_the_callers(acting, office):
    office.avoid_the_months_end()
    agent, ann, bob = acting(budgets=["body.amount=100/month/user", "body.amount=150/month"])

    def pays(who, key, amount):
        return who.call("api/pay", key, {"amount": amount}).status_code == 201

    assert [pays(ann, "1", 80), pays(ann, "2", 30), pays(bob, "1", 60)] == [True, False, True]
    assert [pays(bob, "2", 20), pays(agent, "1", 10)] == [False, True]
    assert [each["used"] for each in ann.get("/v1/grants")["grants"][0]["budgets"]] == ["80", "150"]


def test_the_policy_sees_the_user(acting, office):
    agent, ann, _ = acting()
    made_up = {"caller": agent.name, "target": "/tools/api/tasks"}
    assert office.operator.post("/v1/policy/explain", **made_up)["input"]["user"] is None
    explained = office.operator.post("/v1/policy/explain", **made_up, user=ann.name)
    assert explained["input"]["user"] == ann.name


def test_the_tool_is_told_the_user_on_every_attempt_and_read(acting, ledger):
    agent, ann = acting(names=['a", admin; é%'])
    ledger.answers(DROP, Say())
    assert ann.call("mail/send", headers={"On-Behalf-Of": "root"}).status_code == 201
    ann.call("mail/inbox", None, method="GET")
    told = [each.headers.get_all("on-behalf-of") for each in (*ledger.effects, *ledger.reads)]
    assert told == [[f'name="a%22%2C%20admin%3B%20%C3%A9%25.{agent.name}@example.com"']] * 3
    assert problem(agent.call("mail/send")) == (403, "denied")
    assert len(ledger) == 2


def test_an_mcp_session_is_one_users(acting, ledger):
    _, ann, bob = acting()

    def server(seen):
        result = {"protocolVersion": "2025-11-25", "content": []}
        return Say(200, {"jsonrpc": "2.0", "id": json.loads(seen.body).get("id"), "result": result})

    ledger.answers(server)
    own, other = Raw(ann, "desk").initialize(), Raw(bob, "desk")
    own.call("book", "k")
    assert {each.headers["on-behalf-of"] for each in ledger.effects} == {ann.name}
    other.headers = own.headers
    assert other.send(other.calling("book", "k")).status_code == 404


@pytest.mark.parametrize(
    ("subject", "act", "cause"),
    [
        ("ann\r\nX-Admin: 1", {"sub": "bot"}, "printable"),
        ("ann", {"sub": 7}, "act.sub"),
        ("ann", "bot", "act.sub"),
        ("ann", {"sub": "stranger"}, "its agent 'stranger' is linked to no caller"),
    ],
)
def test_a_token_that_names_no_usable_pair_is_refused(office, issuer, subject, act, cause):
    answer = Client(office, "", issuer.token(subject, act=act)).call("api/tasks")
    assert (answer.status_code, cause in answer.json()["detail"]) == (401, True), answer.text


def test_only_an_agent_acts_for_a_user(acting, ledger):
    _, ann, _ = acting("operator")
    assert ann.request("GET", "/v1/callers").status_code == 401
    assert (ann.call("api/tasks").status_code, len(ledger)) == (401, 0)


def test_a_revocation_stops_the_users_approvals_resends_and_runs(acting, office, ledger):
    agent, ann, bob = acting(action="mail.*")
    office.grant(agent, "api.*", approve_over={"body.amount": 1})
    asked = ((ann, "p"), (ann, "q"), (bob, "p"))
    waiting = [who.call("api/pay", key, {"amount": 2}).headers["effect-id"] for who, key in asked]
    office.operator.post("/v1/tools/api/pause")
    office.operator.post(f"/v1/effects/{waiting[0]}/approve")
    gate = ledger.holds(DROP)
    sending = ann.begin("mail/send")
    ledger.wait_for(1)
    worker = {"id": "r", "worker": "0" * 32}
    assert [each.post("/v1/runs/claim", **worker)["attempt"] for each in (ann, bob)] == [1, 1]

    left = office.operator.post("/v1/users/revoke", user=ann.name)
    assert ([each["action"] for each in left["running"]], left["warnings"]) == (["mail.post"], [])
    ledger.answers(Say())
    gate.open()
    assert sending.result().status_code == 401
    refused = office.operator.request("POST", f"/v1/effects/{waiting[1]}/approve")
    assert "user is revoked" in refused.json()["detail"]
    office.operator.post(f"/v1/effects/{waiting[2]}/approve")
    office.operator.post("/v1/tools/api/resume")
    bob.wait_for("succeeded", "p")

    def of_ann(effect_id):
        return office.operator.get(f"/v1/effects/{effect_id}")

    until(lambda: of_ann(waiting[0])["state"] == "released")
    until(lambda: "recovery_ended" in history(of_ann(left["running"][0]["id"])))
    beats = [each.request("POST", "/v1/runs/heartbeat", json=worker) for each in (ann, bob)]
    assert [each.status_code for each in beats] == [401, 200]
    assert (ann.request("GET", "/v1/effects").status_code, len(ledger)) == (401, 2)

    assert ann.name in office.cli("users", "list").stdout
    office.cli("users", "reinstate", f"corp/{ann.name}")
    assert ann.call("mail/send").status_code == 201
    assert len({each.headers["idempotency-key"] for each in ledger.effects[::2]}) == 1


def test_revoking_a_name_that_was_never_seen_says_so(office):
    assert "check the name" in office.cli("users", "revoke", "nobody").stderr
    assert "not revoked" in office.cli("users", "reinstate", "somebody", status=1).stderr


def test_two_users_runs_of_one_id_are_apart(acting, office, ledger):
    agent, *people = acting()
    answers = []
    for each in (*people, *people):
        with (
            GatewayClient(office.replicas[0].url, each.token) as client,
            client.run("chat-1") as run,
        ):
            answers.append(
                run.call("api", "POST", "/tasks", headers={"X-Test": ledger.name}).json()
            )
    assert (answers[:2] == answers[2:], answers[0] != answers[1], len(ledger)) == (True, True, 2)
    assert (
        "Several" in office.cli("runs", "show", "chat-1", "--caller", agent.name, status=1).stderr
    )
    office.cli("runs", "show", "chat-1", "--user", people[0].name)


def test_nobody_approves_what_was_asked_for_them(acting, office):
    _, ann, bob = acting(approve_over={"body.amount": 1})
    approver = office.caller(action=None, role="approver")
    office.operator.post(f"/v1/callers/{approver.name}/link", issuer="corp", subject=ann.name)
    ids = [each.call("api/pay", json={"amount": 2}).headers["effect-id"] for each in (ann, bob)]
    answers = [approver.request("POST", f"/v1/effects/{each}/approve") for each in ids]
    assert [each.status_code for each in answers] == [403, 200]


@pytest.mark.parametrize("edit", ['caller_claim = "act.sub"', 'key_scope = "user"'])
def test_to_change_whose_keys_they_are_must_be_confirmed(acting, office, edit):
    acting()[1].call("api/tasks")
    text = (office.folder / "gateway.toml").read_text()
    (office.folder / "edited.toml").write_text(text.replace(edit, "").replace("{user}", "me"))
    said = office.cli("--config", "edited.toml", "check", "--database", status=1).stderr
    assert "--confirm-key-change" in said
