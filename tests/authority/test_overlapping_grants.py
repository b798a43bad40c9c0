"""No other grant lifts a limit by accident, nor does a grant's end, and operators are told."""

import pytest

from gateway.cli import common
from gateway.config.load import load
from gateway.model.call import Identity
from gateway.replica.retention import Retention
from gateway.store import authority_snapshot
from tests.admin.test_restore import back_up  # noqa: F401
from tests.support.deployment import problem
from tests.support.logs import log_of
from tests.support.tool import DROP, Say
from tests.support.waiting import until

CAPPED = {"max": {"body.amount": 100}}
DENIED = (403, "denied")


def pay(agent, amount, path="api/refunds"):
    return agent.call(path, f"{path} {amount}", {"amount": amount})


def statuses(agent, *amounts, **options):
    return [pay(agent, amount, **options).status_code for amount in amounts]


@pytest.mark.parametrize("broad", ["api.*", "*", "*.refund", "api.refund*"])
@pytest.mark.parametrize("narrow_first", [True, False])
def test_a_broader_grant_lifts_no_limit(gateway, ledger, broad, narrow_first):
    agent = gateway.caller(ledger, broad if not narrow_first else None)
    narrow = gateway.grant(agent, "api.refund", **CAPPED, approve_over={"body.amount": 50})
    if narrow_first:
        gateway.grant(agent, broad)
    assert statuses(agent, 9000, None, 51, 50) == [403, 403, 409, 201]
    assert (len(ledger), agent.effect("api/refunds 50")["grant_id"]) == (1, narrow)


def test_a_narrower_grant_may_allow_more_and_so_may_one_of_the_same_pattern(gateway, ledger):
    agent = gateway.caller(ledger, "api.*", max={"body.amount": 10})
    gateway.grant(agent, "api.refund", **CAPPED)
    assert (statuses(agent, 100, 101), statuses(agent, 11, path="api/t")) == ([201, 403], [403])
    gateway.grant(agent, "api.refund", max={"body.amount": 500})
    assert statuses(agent, 500, 501) == [201, 403]


def test_where_neither_pattern_contains_the_other_the_limits_of_both_hold(gateway, ledger):
    agent = gateway.caller(ledger, "api.*", approve_over={"body.amount": 50})
    gateway.grant(agent, "*.refund", **CAPPED)
    assert statuses(agent, 101, 51, 50) == [403, 409, 201]


@pytest.mark.parametrize("expires", ["1s", None])
def test_a_limit_outlasts_its_grant_until_a_later_grant_covers_it(gateway, ledger, expires):
    agent = gateway.caller(ledger, "api.*")
    narrow = gateway.grant(agent, "api.refund", **CAPPED, expires=expires)
    if not expires:
        gateway.revoke(narrow)
    until(lambda: not agent.get("/v1/grants")["grants"][1]["live"])
    refused = pay(agent, 9000)
    assert problem(refused) == DENIED
    renewal = f"`effect-gateway grants add {agent.name} 'api.refund' --max body.amount=100`"
    assert renewal in refused.json()["detail"]
    assert statuses(agent, 100) + statuses(agent, 9000, path="api/t") == [201, 201]
    assert [each["still_binds"] for each in agent.get("/v1/grants")["grants"]] == [False, True]

    gateway.grant(agent, "api.charge")
    assert statuses(agent, 9000) == [403]
    gateway.revoke(gateway.grant(agent, "*"))
    assert statuses(agent, 9000) == [201]


def test_an_ended_grant_allows_nothing(gateway, ledger):
    agent = gateway.caller(ledger, "api.refund", **CAPPED)
    gateway.revoke(agent.grant)
    assert pay(agent, 1).json()["rule"] == "no_grant"


def test_an_approval_does_not_carry_a_call_past_a_limit_that_was_set_since(gateway, ledger):
    agent = gateway.caller(ledger, "api.*", approve_over={"body.amount": 50})
    effect_id = pay(agent, 9000).headers["effect-id"]
    gateway.grant(agent, "api.refund", **CAPPED)
    gateway.operator.post(f"/v1/effects/{effect_id}/approve")
    released = agent.wait_for("released", "api/refunds 9000")
    assert (released["receipts"][-1]["rule"], len(ledger)) == ("limit", 0)


def test_nothing_is_resent_past_a_limit_that_was_set_since(gateway, ledger):
    agent, gate = gateway.caller(ledger), ledger.gate(DROP)
    ledger.answers(gate, Say())
    agent.begin("resend/t", json={"amount": 9000})
    ledger.wait_for(1)
    gateway.revoke(gateway.grant(agent, "resend.*", **CAPPED))
    gate.open()
    until(lambda: any(each["type"] == "denied" for each in agent.effect()["receipts"]))
    assert (agent.effect()["state"], len(ledger)) == ("in_doubt", 1)


def test_revoking_either_of_two_crossing_grants_lists_what_runs_under_both(gateway, ledger):
    agent, gate = gateway.caller(ledger, "api.*"), ledger.holds()
    other = gateway.grant(agent, "*.refund", **CAPPED)
    call = agent.begin("api/refunds", json={"amount": 1})
    ledger.wait_for(1)
    assert [len(gateway.revoke(each)["running"]) for each in (other, agent.grant)] == [1, 1]
    gate.open()
    call.result()


BUDGETED = {"budgets": ["body.amount=100/day"]}


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        (("api.refund", CAPPED), ("api.email", {}), None),
        (("api.refund", CAPPED), ("api.*", CAPPED), None),
        (("api.*", {}), ("api.*", {}), None),
        (("api.refund", CAPPED), ("api.*", {}), "does not lift the limits"),
        (("api.refund", BUDGETED), ("api.*", {"budgets": ["calls=9/day"]}), "does not lift"),
        (("api.*", CAPPED), ("api.refund", {}), "not held to that grant's limits"),
        (("api.*", BUDGETED), ("api.refund", BUDGETED), "do not count toward"),
        (("api.refund", {}), ("api.refund", CAPPED), "are alternatives"),
        (("api.refund", BUDGETED), ("api.refund", BUDGETED), "counts toward the budgets of both"),
        (("api.refund", BUDGETED), ("api.refund", {"budgets": ["body.amount=9/week"]}), "from now"),
        (("api.*", CAPPED), ("*.get", {}), "the limits of both hold"),
        (("api.*", {}), ("apy.*", {}), "matches no action"),
    ],
)
def test_adding_a_grant_says_where_it_does_not_do_what_it_seems_to(gateway, first, second, said):
    agent, (action, terms) = gateway.caller(action=first[0], **first[1]), second
    added = gateway.operator.post("/v1/grants", caller=agent.name, action=action, **terms)
    assert said in " ".join(added["warnings"]) if said else added["warnings"] == []


def test_the_commands_say_what_goes_on_and_what_still_binds(gateway):
    agent, alone = gateway.caller(action="api.*"), gateway.caller(action="api.refund", **CAPPED)
    narrow = gateway.grant(agent, "api.refund", **CAPPED)
    assert gateway.revoke(alone.grant)["warnings"] == []
    said = gateway.cli("grants", "revoke", narrow).stderr
    assert f"Calls to api.refund can go on under {agent.grant} (api.*)" in said
    assert f"its limits still bind what {agent.grant} (api.*) allows" in said
    assert "revoked, still binds" in gateway.cli("grants", "list", "--caller", agent.name).stdout
    assert f"{agent.name}: {narrow} (api.refund)" in gateway.cli("check", "--database").stderr
    said = gateway.cli("grants", "add", agent.name, "*").stderr
    assert f"lifts the limits of {narrow} (api.refund), which has ended" in said

    def add(action, **terms):
        added = gateway.operator.post("/v1/grants", caller=alone.name, action=action, **terms)
        gateway.revoke(added["id"])
        return " ".join(added["warnings"])

    assert add("api.refund", **CAPPED, budgets=["calls=5/day"]) == ""
    assert "--max body.amount=100 --budget calls=5/day` and revoke" in add("api.refund", **CAPPED)
    assert "lifts the limits of" in add("api.*", **CAPPED)


ENDED = """
insert into effect_gateway.grants
       (id, caller, action, max, approve_over, budgets, created_at, {end})
select '{name}' || n, %s, {action}, '{{"body.amount": "100"}}', '{{}}', '[]',
       now() - interval '2 days', now() - interval '1 day' + n * interval '1 s'
from generate_series(1, 2000) n
"""
ROWS_READ = """
select seq_tup_read + idx_tup_fetch from pg_stat_xact_user_tables where relname = 'grants'
"""


def test_a_decision_reads_no_more_for_a_long_history_of_ended_grants(deploy, tool, ledger):
    gateway = deploy(f'[tools.api]\nurl = "{tool.url}"')
    agent, config = gateway.caller(ledger), load(gateway.folder / "gateway.toml")
    for name, action, end in (
        ("a", "'api.post'", "expires_at"),
        ("b", "'api.task' || n", "revoked_at"),
        ("c", "'job' || n || '.*'", "expires_at"),
    ):
        gateway.sql(ENDED.format(name=name, action=action, end=end), [agent.name])
    [(credential,)] = gateway.sql(
        "select id from effect_gateway.credentials where caller = %s", [agent.name]
    )
    assert statuses(agent, 101, 100, path="api/t") == [403, 201]

    async def rows_read(access):
        await Retention(config, access.database).run_once()
        async with access.database.transaction(planned_once=True) as tx:
            before = await tx.value(ROWS_READ)
            await authority_snapshot.read(
                tx, None, [Identity("", credential)], actions=["api.post"]
            )
            return await tx.value(ROWS_READ) - before

    with common.database(config) as endpoint:
        assert common.run_at(config, endpoint, rows_read) == 2  # one live, and one that binds
    assert statuses(agent, 101, 99, path="api/t") == [403, 201]


def test_a_restore_keeps_the_limits_of_grants_that_the_backup_lacks(deploy, back_up, tool, ledger):  # noqa: F811
    tools = f'[tools.api]\nurl = "{tool.url}"'
    gateway = deploy(tools)
    (replica,), kept, ended = gateway.replicas, gateway.caller(ledger), gateway.caller(ledger)
    replica.stop()
    backup = back_up(gateway.database_url)
    replica.start()
    gateway.grant(kept, "api.post", budgets=["body.amount=100/day"], expires="1h")
    gateway.revoke(gateway.grant(ended, "api.post", **CAPPED))
    gateway.caller(**CAPPED)  # whom the backup does not know
    replica.stop()
    with log_of(gateway) as log:
        export = log.export("latest.jsonl")

    gateway.database_url = backup
    gateway.configure(tools)
    gateway.cli("receipts", "restore", export)
    replica.start()
    gateway.operator.post("/v1/tools/api/resume")
    for agent in (kept, ended):
        assert statuses(agent, 9000, 100, path="api/t") == [403, 201]
