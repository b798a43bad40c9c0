"""Setting callers' groups and grants' approvers."""

import json

import pytest

from gateway.admin import callers, grants
from gateway.admin.restore import restore
from gateway.model.call import Role
from tests.admin.test_restore import ACT, back_up  # noqa: F401
from tests.support.logs import Log
from tests.support.waiting import until


@pytest.fixture(scope="module")
def ops(gateway):
    return gateway.operator


def test_groups_and_approvers_are_listed_recorded_and_counted(gateway, ops):
    gateway.cli("callers", "add", "anna", "--role", "approver", "--group", "tax", "--group", "law")
    ops.post("/v1/callers", name="bot")
    terms = ["--approve-over", "body.amount=5", "--approvers", "tax", "--approvals", "2"]
    short = "needs 2 approvals from the group tax, and only 1 of"
    assert short in gateway.cli("grants", "add", "bot", "api.refund", *terms).stderr
    assert "approvers tax, 2 approvals" in gateway.cli("grants", "list").stdout
    assert "law, tax" in gateway.cli("callers", "list").stdout

    ops.post("/v1/callers", name="ben", role="approver", groups=["tax"])
    same = {"approve_over": {"body.amount": 5}, "approvers": "tax", "approvals": 2}
    assert ops.post("/v1/grants", caller="bot", action="api.charge", **same)["warnings"] == []
    own = ops.post("/v1/grants", caller="ben", action="api.charge", **same)
    assert short in own["warnings"][0]
    gateway.revoke(own["id"])
    easier = ops.post("/v1/grants", caller="bot", action="api.charge", **same | {"approvals": 1})
    assert f"{easier['id']} (api.charge) lets calls past" in easier["warnings"][0]

    assert short in gateway.cli("callers", "set-groups", "anna", "law").stderr
    assert ops.post("/v1/callers/anna/groups", groups=["law", "law"])["groups"] == ["law"]
    assert "and none of" in ops.post("/v1/callers/ben/revoke")["warnings"][0]
    until(lambda: ops.get("/v1/receipts", caller="ben", type="caller_revoked")["receipts"])
    added, changed = ops.get("/v1/receipts", caller="anna")["receipts"]
    assert added["groups"] == changed["previous_groups"] == ["law", "tax"]
    assert (changed["type"], changed["groups"]) == ("groups_changed", ["law"])
    granted = ops.get("/v1/receipts", caller="bot", type="grant_added")["receipts"][0]
    assert (granted["approvers"], granted["approvals"]) == ("tax", 2)


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("callers", {"name": "x", "groups": ["tax"]}, "the role agent does not"),
        ("callers/ops/groups", {"groups": ["tax,law"]}, "cannot name a group"),
        ("grants", {"caller": "ops", "action": "*", "approvers": ""}, "cannot name a group"),
        ("grants", {"caller": "ops", "action": "*", "approvals": 0}, "from 1 to 10"),
    ],
)
def test_a_wrong_group_or_number_is_refused(ops, path, body, said):
    answer = ops.request("POST", f"/v1/{path}", content=json.dumps(body))
    assert (answer.status_code, said in answer.json()["detail"]) == (400, True)


def test_a_restore_keeps_a_departure_from_a_group_and_a_lost_grants_approvers(
    migrated_database,
    back_up,  # noqa: F811
    tmp_path,
):
    with Log(migrated_database(), tmp_path) as live:
        live.run(callers.add(live.access, ACT, "anna", Role.APPROVER, ["law", "tax"]))
        live.catch_up()
        backup = back_up(live.url)
        live.run(callers.set_groups(live.access, ACT, "anna", ["law", "new"]))
        terms = {"approve_over": [("body.amount", "5")], "approvers": "law", "approvals": 2}
        live.run(grants.add(live.access, ACT, "anna", "api.*", **terms))
        export = live.export()
    with Log(backup, tmp_path) as restored:
        result = restored.run(restore(restored.access, ACT, export, []))
        (anna,) = restored.run(callers.find(restored.access, None))
        (grant,) = restored.run(grants.find(restored.access, None))
    assert [each["type"] for each in result.not_redone] == ["groups_changed", "grant_added"]
    assert anna.groups == ["law"]
    assert (grant.still_binds, grant.approvers, grant.approvals) == (True, "law", 2)
