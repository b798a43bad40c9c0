"""An observed tool gets every call, and enforcing later repeats nothing that had a key."""

import json
import tomllib

import pytest

from effect_client.protocol import mcp_meta
from gateway.config.load import ConfigError, load
from tests.support.deployment import Deployment, problem, replayed
from tests.support.tool import DROP, Say
from tests.support.waiting import until
from tests.web.mcp.support import Raw

TOOLS = """
[tools.shop]
url = "{url}"
mode = "{mode}"
recovery = "resend"
dedup_window_seconds = 3600
backoff_seconds = 0.01
[tools.shop.operations.refund]
match = "POST /refunds"
key = "body.order"
[tools.shop.operations.wire]
match = "POST /wires/{{id}}"
mode = "enforce"
key = "path.id"
[tools.shop.operations.customer]
match = "GET /customers/{{id}}"
subject = "path.id"
receipt = true

[tools.pay]
url = "{url}"
mode = "{mode}"
key_header = "Request-Id"

[tools.desk]
kind = "mcp"
url = "{url}"
mode = "{mode}"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, migrated_database, tool):
    """Its first replica observes, and `enforcing` does not."""
    folder, tools = tmp_path_factory.mktemp("observing"), TOOLS.format(url=tool.url, mode="enforce")
    with Deployment(folder, migrated_database(), tools) as site:
        (site.enforcing,) = site.start()
        site.configure(TOOLS.format(url=tool.url, mode="observe"))
        site.start()
        site.replicas.reverse()
        yield site
        site.check_logs()
        site.cli("receipts", "export", "-o", "all.jsonl")
        key = site.cli("receipts", "key").stdout.strip()
        assert "only observed" in site.cli("receipts", "verify", "all.jsonl", "--key", key).stdout


def would(site, answer):
    receipts = site.operator.get(f"/v1/effects/{answer.headers['effect-id']}")["receipts"]
    assert all(each["observed"] for each in receipts if "revision" in each)
    return [each["would"] for each in receipts if "would" in each][-1]


def test_every_call_is_forwarded_with_its_own_key_and_says_what_enforcing_would_do(site, ledger):
    site.avoid_the_months_end()
    limits = {"max": {"body.n": 100}, "approve_over": {"body.n": 50}}
    agent = site.caller(ledger, "shop.post", **limits, budgets=["body.n=60/month"])
    calls = {
        "send": ("shop/t", "a", {"n": 1}),
        "replay": ("shop/t", "a", {"n": 1}),
        "payload_mismatch": ("shop/t", "a", {"n": 2}),
        "key_missing": ("shop/t", None, {"n": 1}),
        "key_invalid": ("shop/t", '"', {"n": 1}),
        "denied": ("shop/refunds", "b", {"order": 1}),
        "approval_pending": ("shop/t", "c", {"n": 51}),
    }
    answers = [agent.call(*each) for each in calls.values()]
    answers += [agent.call("shop/t", key, {"n": 40}) for key in "de"]
    assert [would(site, each) for each in answers] == [*calls, "send", "budget_exhausted"]
    assert {(each.status_code, replayed(each)) for each in answers} == {(201, False)}
    keys = [key for _, key, _ in calls.values()]
    assert [each.headers["idempotency-key"] for each in ledger.effects] == [*keys, "d", "e"]
    assert agent.call("shop/orders", None, method="GET").status_code == 200


@pytest.mark.parametrize("said", [Say(500), Say(200, {"ok": False}), Say(429), Say(422)])
def test_the_caller_gets_the_tools_answer_and_nothing_is_sent_again(site, ledger, said):
    agent = site.caller(ledger)
    ledger.answers(said)
    assert problem(agent.call("shop/t")) == (said.status, None)
    assert (agent.effect()["recovering"], len(ledger)) == (False, 1)


def test_a_lost_answer_is_said_to_be_unknown_and_calls_nobody_out(site, ledger):
    agent = site.caller(ledger)
    ledger.answers(DROP)
    assert problem(agent.call("shop/t"))[1] == "outcome_unknown"
    assert "needs_operator" not in agent.effect()["receipts"][-1]


@pytest.mark.parametrize("key", ["k", None])
@pytest.mark.parametrize("first", [Say(), Say(422), Say(429), Say(500), DROP])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_key_that_succeeded_while_observed_is_never_sent_again(
    site, ledger, key, first, overlaps
):
    agent = site.caller(ledger)
    call = ("shop/t", key, {}) if key else ("shop/refunds", None, {"order": 1})
    ledger.answers(gate := ledger.gate(first), Say())
    earlier = agent.begin(*call)
    ledger.wait_for(1)
    if not overlaps:
        gate.open()
        earlier.result()
    assert agent.call(*call).status_code == 201
    gate.open()
    earlier.result()
    retry = agent.call(*call, via=site.enforcing)
    is_unknown = overlaps and first != Say()
    assert (retry.headers["effect-state"], len(ledger)) == (
        ["succeeded", "in_doubt"][is_unknown],
        2,
    )
    last = site.operator.get(f"/v1/effects/{retry.headers['effect-id']}")["receipts"][-1]
    assert last.get("needs_operator", False) == is_unknown


def test_another_request_that_succeeds_under_a_failed_key_spends_it(site, ledger):
    agent = site.caller(ledger)
    ledger.answers(Say(422), Say())
    assert [agent.call("shop/t", json={"n": n}).status_code for n in (1, 2)] == [422, 201]
    assert replayed(agent.call("shop/t", json={"n": 2}, via=site.enforcing))


@pytest.mark.parametrize("first", [Say(), Say(422), Say(429)])
def test_a_business_key_beside_a_used_header_key_is_spent(site, ledger, first):
    agent = site.caller(ledger)
    ledger.answers(first, Say())
    agent.call("shop/refunds", json={"order": 1, "n": 0})
    for order in (1, 2)[first == Say() :]:
        answer = agent.call("shop/refunds", json={"order": order})
        assert would(site, answer) in ("payload_mismatch", "cancelled")
        assert replayed(
            agent.call("shop/refunds", f"new-{order}", {"order": order}, via=site.enforcing)
        )


def test_a_revoked_grant_stays_revoked_unless_narrower_ones_replace_it(site, ledger):
    agent = site.caller(ledger, "shop.get")
    refunds, whole = site.grant(agent, "shop.refund"), site.grant(agent, "shop.*")
    site.revoke(whole)
    assert agent.call("shop/t", "1").status_code == 403
    site.grant(agent, "shop.put")
    assert agent.call("shop/refunds", "1", {"order": 1}).status_code == 201
    site.revoke(refunds)
    statuses = [
        agent.call(f"shop/{path}", "2", {"order": 2}).status_code for path in ("refunds", "t")
    ]
    assert statuses == [403, 201]
    draft = tomllib.loads(site.operator.get("/v1/report", caller=agent.name)["grants"])
    assert "shop.refund" not in [each["action"] for each in draft["callers"][agent.name]["grants"]]


def test_a_header_key_beside_a_used_business_key_is_spent_too(site, ledger):
    agent = site.caller(ledger)
    for key in "ab":
        answer = agent.call("shop/refunds", key, {"order": 1, "note": key})
    retry = agent.call("shop/refunds", "b", {"order": 1, "note": "b"}, via=site.enforcing)
    assert (replayed(retry), retry.text, len(ledger)) == (True, answer.text, 2)


def test_a_key_in_the_tools_own_header_is_passed_on_and_spent(site, ledger):
    agent, keyed = site.caller(ledger), {"Request-Id": "r-1"}
    agent.call("pay/t", None, headers=keyed)
    assert replayed(agent.call("pay/t", None, headers=keyed, via=site.enforcing))
    assert [each.headers["request-id"] for each in ledger.effects] == ["r-1"]


def test_what_was_promised_under_enforcement_holds(site, ledger):
    agent = site.caller(ledger, approve_over={"body.n": 1})
    agent.call("shop/t", "done", {"n": 1}, via=site.enforcing)
    agent.post("/v1/effects/cancel", tool="shop", key="void")
    waits = agent.call("shop/refunds", "no", {"order": 1, "n": 2}, via=site.enforcing)
    assert problem(agent.call("shop/refunds", "no", {"order": 1, "n": 2}))[1] == "approval_pending"
    site.operator.post(f"/v1/effects/{waits.headers['effect-id']}/reject")
    assert replayed(agent.call("shop/t", "done", {"n": 1}))
    assert problem(agent.call("shop/t", "void", {"n": 1}))[1] == "cancelled"
    assert problem(agent.call("shop/refunds", "x", {"order": 1, "n": 1}))[1] == "approval_pending"
    assert len(ledger) == 1


def test_a_grant_on_the_tool_is_needed_and_withdrawals_hold(site, ledger):
    agent = site.caller(ledger, "shop.*")
    assert agent.call("pay/t").status_code == 403
    grant = site.grant(agent, "pay.get")
    assert agent.call("pay/t", "1").status_code == 201
    site.operator.post("/v1/tools/pay/pause")
    assert agent.call("pay/t", "2").status_code == 403
    site.operator.post("/v1/tools/pay/resume")
    site.revoke(grant)
    assert [agent.call("pay/t", key).status_code for key in ("1", None)] == [403, 403]
    site.operator.post(f"/v1/callers/{agent.name}/revoke")
    assert (agent.call("shop/t").status_code, len(ledger)) == (401, 1)


def test_an_enforced_operation_of_an_observed_tool_has_no_way_round(site, ledger):
    agent = site.caller(ledger, "shop.get")
    assert [agent.call(path).status_code for path in ("shop/wires/1", "shop/wires/1/x")] == [
        403
    ] * 2
    assert len(ledger) == 0


def test_an_mcp_client_with_no_keys_and_one_grant_sees_and_calls_every_tool(site, ledger):
    client = Raw(site.caller(ledger, "desk.find"), "desk")

    def server(seen):
        result = {"tools": [{"name": "book"}], "content": []}
        return Say(200, {"jsonrpc": "2.0", "id": json.loads(seen.body)["id"], "result": result})

    ledger.answers(server)
    assert client.ask(client.message("tools/list"))["result"]["tools"] == [{"name": "book"}]
    assert not any(client.call("book", key).get("isError") for key in (None, "k", "k"))
    marks = [json.loads(each.body)["params"]["_meta"] for each in ledger.effects[1:]]
    assert [each.get(mcp_meta.KEY) for each in marks] == [None, "k", "k"]
    draft = tomllib.loads(site.operator.get("/v1/report", tool="desk")["keys"])
    assert draft["tools"]["desk"]["operations"] == {"book": {}}  # it may only read


def test_a_read_that_asks_for_it_has_a_receipt_under_its_subject(site, ledger):
    agent = site.caller(ledger)
    for path in ("customers/c-17", "customers/c-17.json", "customers/c-18", "orders/c-17"):
        agent.call(f"shop/{path}", None, method="GET", via=site.enforcing)
    until(lambda: len(agent.get("/v1/receipts", type="read")["receipts"]) == 3)
    found = site.operator.get("/v1/receipts", subject="c-17")["receipts"]
    assert [(e["action"], e["grant_id"]) for e in found] == [("shop.customer", agent.grant)] * 2
    assert "c-17" not in json.dumps(found)


@pytest.mark.parametrize(
    "setting",
    [
        'mode = "observed"',
        'mode = ""',
        'mod = "observe"',
        'mode = "observe"\nrecovery = "receiver"',
    ],
)
def test_a_slip_never_turns_observing_on(tmp_path, setting):
    (tmp_path / "g.toml").write_text(f'[tools.t]\nurl = "http://127.0.0.1:1"\n{setting}')
    with pytest.raises(ConfigError, match=r"tools\.t\.mod"):
        load(tmp_path / "g.toml")


def test_the_report_counts_calls_and_duplicates_and_its_drafts_load(site, ledger, tmp_path):
    agent = site.caller(ledger, "pay.*")
    site.grant(agent, "shop.*", max={"body.n": 5})
    for order in (1, 1, 2):
        agent.call(f"pay/v1/shops/shop_{'aB'[order % 2]}cDeFgHiJ/orders", None, {"order_id": order})
    for key, n in ("a1", "a1", "b9"):
        agent.call("shop/t", key, {"n": int(n)})
    agent.call("pay/orders", None, method="GET")
    found = site.operator.get("/v1/report", caller=agent.name)
    assert [(e["action"], e["would"], e["calls"], e["without_key"]) for e in found["calls"]] == [
        ("pay.get", "send", 1, 0),
        ("pay.post", "key_missing", 3, 3),
        ("shop.post", "denied", 1, 0),
        ("shop.post", "replay", 1, 0),
        ("shop.post", "send", 1, 0),
    ]
    duplicates = [(e["action"], e["same_key"], e["calls"]) for e in found["duplicates"]]
    assert duplicates == [("pay.post", False, 1), ("shop.post", True, 1)]

    (tmp_path / "g.toml").write_text((site.folder / "gateway.toml").read_text() + found["keys"])
    tools = load(tmp_path / "g.toml").tools
    drafted = tools["pay"].operations["post_shops_orders"]
    assert (drafted.match, drafted.key) == ("POST /v1/shops/{shop_id}/orders", ("arguments",))
    assert '# key = ["path.shop_id", "body.order_id"]' in found["keys"]
    assert tools["shop"].operations["post_t"].key == ()
    # A narrower grant would lift the limit on shop.*.
    grants = tomllib.loads(found["grants"])["callers"][agent.name]["grants"]
    assert [each["action"] for each in grants] == ["shop.*", "pay.get", "pay.post_shops_orders"]
