"""Every route, with every role, with no token, and with another caller's ids."""

import re

import pytest

from tests.support.deployment import problem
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
