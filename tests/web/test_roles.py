"""Every route, with every role, with no token, and with another caller's or group's ids."""

import re

import pytest

from tests.support.deployment import problem
from tests.support.groups import grant, member, supervised
from tests.support.tool import DROP
from tests.support.waiting import until

ROLES = ("agent", "approver", "auditor", "operator")
ANYONE = set(ROLES)
OPERATORS = {"operator"}
APPROVERS = {"approver", "operator"}
AUDITORS = {"auditor", "operator"}

NO_EFFECT = "00000000-0000-7000-a000-000000000000"
SUBJECT = {"issuer": "https://id.example.com", "subject": "s"}
WORKER = {"id": "roles", "worker": NO_EFFECT}

# Changes name things that do not exist, so that whoever may make them is told just that.
ROUTES = {
    "GET /v1/effects": (ANYONE, None),
    "GET /v1/effects/{effect_id}": (ANYONE, None),
    "GET /v1/effects/{effect_id}/proof": (ANYONE, None),
    "POST /v1/effects/cancel": (ANYONE, {"tool": "api", "key": "unused"}),
    "POST /v1/effects/correct": (
        OPERATORS,
        {"caller": "nobody", "tool": "api", "key": "k", "as": "succeeded", "reason": "r"},
    ),
    "POST /v1/effects/{effect_id}/approve": (APPROVERS, {}),
    "POST /v1/effects/{effect_id}/reject": (APPROVERS, {}),
    "POST /v1/effects/{effect_id}/resolve": (OPERATORS, {"as": "succeeded", "reason": "r"}),
    "POST /v1/effects/{effect_id}/correct": (OPERATORS, {"as": "succeeded", "reason": "r"}),
    "POST /v1/effects/reclassify": (OPERATORS, {"plan": True}),
    "POST /v1/effects/erase": (OPERATORS, {"subject": "nobody"}),
    "POST /v1/effects/{effect_id}/reopen": (OPERATORS, {}),
    "POST /v1/effects/{effect_id}/erase": (OPERATORS, {}),
    "POST /v1/effects/{effect_id}/undo": (ANYONE, {}),
    "POST /v1/runs/undo": (ANYONE, {"id": "none"}),
    "POST /v1/recalls/plan": (AUDITORS, {"caller": "nobody"}),
    "POST /v1/recalls": (OPERATORS, {"caller": "nobody"}),
    "GET /v1/recalls/{recall_id}": (ANYONE, None),
    "POST /v1/recalls/{recall_id}/stop": (OPERATORS, {}),
    "GET /v1/runs": (ANYONE, None),
    "GET /v1/runs/{run_id}": (ANYONE, None),
    "POST /v1/runs/claim": (ANYONE, WORKER),
    "POST /v1/runs/pick-up": (ANYONE, {"worker": NO_EFFECT, "functions": ["f"]}),
    "POST /v1/runs/heartbeat": (ANYONE, WORKER),
    "POST /v1/runs/note": (ANYONE, WORKER | {"step": "1", "note": "1"}),
    "POST /v1/runs/end": (ANYONE, WORKER | {"ending": "succeeded"}),
    "GET /v1/callers": (AUDITORS, None),
    "POST /v1/callers": (OPERATORS, {"name": "ops"}),
    "POST /v1/callers/{name}/rotate": (OPERATORS, {}),
    "POST /v1/callers/{name}/revoke": (OPERATORS, {}),
    "POST /v1/callers/{name}/groups": (OPERATORS, {"groups": []}),
    "POST /v1/callers/{name}/link": (OPERATORS, SUBJECT),
    "POST /v1/callers/{name}/unlink": (OPERATORS, SUBJECT),
    "GET /v1/users": (AUDITORS, None),
    "POST /v1/users/revoke": (OPERATORS, {"user": f"user_{0:032}"}),
    "POST /v1/users/reinstate": (OPERATORS, {"user": f"user_{1:032}"}),
    "GET /v1/report": (AUDITORS, None),
    "GET /v1/callers/export": (AUDITORS, None),
    "POST /v1/apply": (OPERATORS, {}),
    "GET /v1/grants": (ANYONE, None),
    "POST /v1/grants": (OPERATORS, {"caller": "nobody", "action": "*"}),
    "POST /v1/grants/{grant_id}/revoke": (OPERATORS, {}),
    "GET /v1/tools": (APPROVERS | AUDITORS, None),
    "POST /v1/tools/{name}/pause": (OPERATORS, {}),
    "POST /v1/tools/{name}/resume": (OPERATORS, {}),
    "GET /v1/policy": (AUDITORS, None),
    "GET /v1/policy/versions": (AUDITORS, None),
    "GET /v1/policy/versions/{version}": (AUDITORS, None),
    "POST /v1/policy/activate": (OPERATORS, {"version": "0123456789ab"}),
    "POST /v1/policy/bundle": (OPERATORS, {}),
    "POST /v1/policy/explain": (AUDITORS, {"caller": "ops", "target": "/tools/api/t"}),
    "GET /v1/receipts": (ANYONE, None),
    "GET /v1/receipts/export": (AUDITORS, None),
    "GET /v1/receipts/{index}/proof": (ANYONE, None),
    "GET /v1/checkpoint": (ANYONE, None),
    "GET /v1/checkpoint/consistency": (ANYONE, None),
    "POST /v1/reconcile": (ANYONE, [{"tool": "api", "key": "k", "state": "succeeded"}]),
    "GET /v1/signing-keys": (ANYONE, None),
    "POST /v1/signing-keys/{key_id}/retire": (OPERATORS, {}),
    "POST /v1/ticket-keys/{key_id}/retire": (OPERATORS, {}),
    "GET /v1/webhooks": (AUDITORS, None),
    "POST /v1/webhooks/{name}/move": (OPERATORS, {"after": 0}),
    "POST /v1/webhooks/{name}/resend": (OPERATORS, {}),
    "POST /v1/permits": (set(), {}),  # only a ticket will do
}
PUBLIC = {"GET /healthz", "GET /readyz", "GET /v1/ticket-keys"}
QUERIES = {
    "/v1/checkpoint/consistency": {"first": 1},
    "/v1/receipts/export": {"effect_id": NO_EFFECT},
}


@pytest.fixture(scope="module")
def staff(gateway):
    people = {role: gateway.caller(action=None, role=role) for role in ROLES}
    people["revoked"] = gateway.caller(action=None, role="operator")
    gateway.operator.post(f"/v1/callers/{people['revoked'].name}/revoke")
    return people


def test_the_table_lists_every_route(gateway):
    paths = gateway.operator.get("/openapi.json")["paths"]
    served = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    assert served == ROUTES.keys() | PUBLIC


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_serves_its_roles_and_no_others(staff, route):
    allowed, body = ROUTES[route]
    method, path = route.split()
    path = re.sub(r"\{\w+\}", "0" * 12, path.replace("{effect_id}", NO_EFFECT))

    def status(who, **options):
        answer = staff[who].request(method, path, json=body, params=QUERIES.get(path), **options)
        assert answer.status_code < 500, answer.text
        return answer.status_code

    assert {role for role in ROLES if status(role) not in (401, 403)} == allowed
    assert status("revoked") == status("operator", headers={"Authorization": ""}) == 401


def test_to_an_agent_another_callers_effects_do_not_exist(gateway, staff, agent, ledger):
    ledger.answers(DROP)
    effect_id = agent.call("api/t", "theirs").headers["effect-id"]
    receipt = until(lambda: agent.get("/v1/receipts", effect_id=effect_id)["receipts"])[0]
    other = staff["agent"]

    for path in (
        f"effects/{effect_id}",
        f"effects/{effect_id}/proof",
        f"receipts/{receipt['index']}/proof",
    ):
        assert agent.request("GET", f"/v1/{path}").status_code == 200
        assert problem(other.request("GET", f"/v1/{path}")) == (404, "not_found")
    for route, query in [
        ("effects", {"caller": agent.name}),
        ("effects", {"tool": "api", "key": "theirs"}),
        ("grants", {"caller": agent.name}),
        ("receipts", {"effect_id": effect_id}),
        ("receipts", {"caller": agent.name}),
    ]:
        assert staff["auditor"].get(f"/v1/{route}", **query)[route] != []
        assert other.request("GET", f"/v1/{route}", params=query).json().get(route, []) == []

    theirs = {"tool": "api", "key": "theirs", "caller": agent.name}
    for role in ("agent", "approver", "auditor"):
        assert problem(staff[role].request("POST", "/v1/effects/cancel", json=theirs)) == (
            403,
            "denied",
        )
    assert staff["operator"].post("/v1/effects/cancel", **theirs)["id"] == effect_id
    reconciled = other.request("POST", "/v1/reconcile", json=[theirs | {"state": "succeeded"}])
    assert effect_id not in reconciled.text


@pytest.fixture(scope="module")
def payments(gateway, tool):
    """What an agent of the group finance has left: effects of each kind, a run and its step."""
    ledger = tool.ledger()
    agent = supervised(gateway, ledger)
    claim = WORKER | {"id": "payroll", "function": "pay", "input": '"private"'}
    run = agent.post("/v1/runs/claim", **claim)["effect_id"]
    step = {"Effect-Run": "payroll", "Effect-Step": "1", "Effect-Worker": NO_EFFECT}
    small = agent.call("api/orders/7/emails", None, {"amount": 5}, headers=step)
    ids = {
        "pending": agent.call("api/refunds", "held", {"amount": 500}).headers["effect-id"],
        "small": small.headers["effect-id"],
        "cancelled": agent.post("/v1/effects/cancel", tool="api", key="unsent")["id"],
        "run": run,
    }
    yield agent, ids
    ledger.close()


@pytest.fixture(scope="module")
def outsiders(gateway):
    return [member(gateway, "support"), member(gateway)]


@pytest.mark.parametrize("route", [r for r in ROUTES if "approver" in ROUTES[r][0]])
def test_no_route_shows_an_approver_another_groups_effects(payments, outsiders, route):
    (agent, ids), (method, path), (_, body) = payments, route.split(), ROUTES[route]
    receipts = until(lambda: agent.get("/v1/receipts", effect_id=ids["run"])["receipts"])
    names = [receipts[0]["index"]] if "{index}" in path else [*ids.values(), "payroll"]
    for outsider in outsiders:
        if "{" in path:
            for name in names:
                answer = outsider.request(method, re.sub(r"\{\w+\}", str(name), path), json=body)
                assert problem(answer) == (404, "not_found")
            continue
        for query in ({}, {"caller": agent.name}, {"effect_id": ids["pending"]}):
            params = QUERIES.get(path, {}) | query
            answer = outsider.request(method, path, json=body, params=params)
            assert not any(each in answer.text for each in (agent.name, *ids.values()))


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ({}, "pending small cancelled run"),
        ({"state": "pending"}, "pending"),
        ({"tool": "api"}, "pending small cancelled"),
        ({"tool": "api", "state": "succeeded"}, "small"),
        ({"subject": "7"}, "small"),
        ({"key": "held"}, "pending"),
        ({"tool": "api", "operation": "email", "key": "7"}, "small"),
    ],
)
def test_a_search_finds_a_groups_effects_only_for_its_members(
    gateway, staff, payments, outsiders, query, names
):
    ids = payments[1]

    def found(person):
        listed = person.get("/v1/effects", **query)["effects"]
        return {each["id"] for each in listed}.intersection(ids.values())

    for insider in (member(gateway, "legal", "finance"), staff["auditor"], staff["operator"]):
        assert found(insider) == {ids[name] for name in names.split()}
    assert not any(map(found, outsiders))


def test_a_member_reads_its_groups_run_with_its_steps(gateway, payments):
    run = member(gateway, "finance").get("/v1/runs/payroll")
    assert (run["input"], run["steps"][0]["effect"]["id"]) == ('"private"', payments[1]["small"])


def test_an_approver_pages_through_what_the_deciding_grants_open_to_it(gateway, ledger):
    agent, sam = gateway.caller(ledger), member(gateway, "support")

    def call(path, key):
        return agent.call(f"api/{path}", key, {"order": key}).headers["effect-id"]

    def seen(before=""):
        page = sam.get("/v1/effects", caller=agent.name, limit=1, before=before)
        (one,) = page["effects"]
        return [one["id"], *(seen(page["next"]) if page["next"] else ())]

    early_refund, early_other = call("refunds", "a"), call("t", "b")
    assert seen() == [early_other, early_refund]
    gateway.grant(agent, "api.post")
    finance = grant(gateway, agent, "api.*", "finance")
    grant(gateway, agent, "api.charge", "support")
    refund, other, charge, _ = map(call, ("refunds", "t", "charges", "refunds"), "cdef")
    assert seen() == [charge, other, early_other]
    gateway.revoke(finance)
    gateway.grant(agent, "api.*")
    assert seen() == [charge, other, early_other, early_refund], f"{refund} stays with finance"


@pytest.mark.parametrize(
    "body",
    [
        b'{"tool": "api", "key": "k"}',
        b'\xef\xbb\xbf{\r\n"tool": "api",\r\n"key": "k"}\r\n',
    ],
)
@pytest.mark.parametrize("media_type", ["application/x-www-form-urlencoded", "text/plain"])
def test_json_is_read_as_curl_and_windows_send_it(agent, body, media_type):
    answer = agent.request(
        "POST", "/v1/effects/cancel", content=body, headers={"Content-Type": media_type}
    )
    assert answer.json()["state"] == "cancelled"


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("grants", '{"caller": "ops", "action": "*", "maximum": {}}', "body.maximum"),
        ("grants", '{"caller": "ops", "action": "*", "action": "x.y"}', "appears twice"),
        ("grants", '{"caller": "ops", "action": "*", "max": {"body.a": -1}}', "no sign"),
        (
            "grants",
            '{"caller": "ops", "action": "*", "max": {"body.a": "1e999999999"}}',
            "not a limit",
        ),
        ("grants", '{"caller": "ops", "action": "*", "budgets": ["calls=5"]}', "500/day"),
        ("grants", '{"caller": "ops", "action": "*", "expires": "2020-01-01T00:00"}', "offset"),
        ("grants", '{"caller": "o\\u0000", "action": "*"}', "no caller"),
        ("callers", '{"name": "x", "reason": "\\u0000"}', "printable"),
        ("callers", '{"name": "\\ud800"}', "surrogate"),
        ("callers", "", "required"),
    ],
)
def test_a_wrong_body_gets_a_problem_that_names_the_cause(gateway, path, body, said):
    answer = gateway.operator.request("POST", f"/v1/{path}", content=body)
    assert answer.status_code in (400, 404)
    assert said in answer.json()["detail"]
