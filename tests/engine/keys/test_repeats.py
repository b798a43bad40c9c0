"""Repeats that are meant: after a window, or after the effect was superseded."""

import pytest

from tests.engine.keys.conftest import told, verdicts
from tests.support.tool import DROP, Say


def age(site, agent, seconds):
    site.sql(
        "update effect_gateway.effects set updated_at = updated_at - %s * interval '1 second' "
        "where caller = %s",
        (seconds, agent.name),
    )


def test_a_window_frees_a_key_and_leaves_its_header_keys_behind(site, agent, ledger):
    def say(*keys):
        calls = [
            agent.begin("shop/say", key, {"text": "hi"}, via=site.replicas[n % 2])
            for n, key in enumerate(keys)
        ]
        return {call.result().content for call in calls}

    first = say("a", "b", None)
    age(site, agent, 3000)
    assert say("c") == first and len(first) == 1
    age(site, agent, 601)
    assert say("a", "b", "c") == first
    second = say("d", "e", None, None)
    assert len(first | second) == len(ledger) == 2
    assert (say("c"), say(None)) == (first, second)
    assert verdicts(agent, ("hi", "say"), ("hi", "say")) == ["agreed"] * 2
    assert verdicts(agent, ("hi", "say")) == ["unresolved"]


def test_cancel_resume_cancel_is_three_effects(site, agent, ledger, ref):
    def cancel(key):
        return told(agent.call(f"shop/plans/{ref}/cancel", key))

    other = site.caller(ledger)
    other.call(f"shop/plans/{ref}/resume", "before")
    assert [cancel("a"), cancel("b")] == ["succeeded now", "succeeded again"]
    other.call("shop/plans/another/resume", "another")
    ledger.answers(Say(400), Say())
    other.call(f"shop/plans/{ref}/resume", "refused")
    assert cancel("c") == "succeeded again"

    resumed = other.call(f"shop/plans/{ref}%20/resume", "after").headers["effect-id"]
    site.operator.post(f"/v1/effects/{resumed}/erase")
    assert [cancel(key) for key in "abde"] == [
        *("succeeded again", "succeeded again", "succeeded now", "succeeded again")
    ]
    assert [seen.target.endswith("/cancel") for seen in ledger.effects].count(True) == 2


@pytest.mark.parametrize("was_resumed", [True, False])
def test_an_effect_binds_again_if_what_superseded_it_did_not_happen(
    site, agent, ledger, ref, was_resumed
):
    def cancel(key):
        return told(agent.call(f"shop/plans/{ref}/cancel", key))

    ledger.answers(Say(), Say(202), Say(429), Say())
    cancel("a")
    resumed = agent.call(f"shop/plans/{ref}/resume", "b").headers["effect-id"]
    assert cancel("c").startswith("released")
    if not was_resumed:
        finding = {"as": "not-executed", "reason": "Dropped", "force": True}
        site.operator.post(f"/v1/effects/{resumed}/correct", **finding)
    second = "succeeded now" if was_resumed else "cancelled cancelled"
    assert [cancel("c"), cancel("d"), len(ledger)] == [second, "succeeded again", 3 + was_resumed]


@pytest.mark.parametrize("was_resumed", [True, False])
def test_an_approval_does_not_repeat_an_effect_that_binds_again(site, ledger, ref, was_resumed):
    agent = site.caller(ledger, approve_over={"body.amount": 100})

    def begin(act, key, amount):
        answer = agent.call(f"shop/plans/{ref}/{act}", key, {"amount": amount})
        return f"/v1/effects/{answer.headers['effect-id']}"

    begin("cancel", "a", 1)
    resumed, waiting = begin("resume", "b", 1), begin("cancel", "c", 500)
    if not was_resumed:
        finding = {"as": "not-executed", "reason": "Dropped", "force": True}
        site.operator.post(f"{resumed}/correct", **finding)
    site.operator.post(f"{waiting}/approve")
    agent.wait_for("succeeded" if was_resumed else "cancelled", "c")
    assert len(ledger) == 2 + was_resumed


def test_only_a_settled_effect_is_freed(site, agent, ledger, ref):
    ledger.answers(DROP, Say())
    unknown = agent.call(f"shop/plans/{ref}/cancel", "a").headers["effect-id"]
    agent.call(f"shop/plans/{ref}/resume", "b")
    assert told(agent.call(f"shop/plans/{ref}/cancel", "c")) == "in_doubt outcome_unknown"
    site.operator.post(f"/v1/effects/{unknown}/resolve", reason="Seen", **{"as": "succeeded"})
    assert told(agent.call(f"shop/plans/{ref}/cancel", "c")) == "succeeded now"


def test_a_call_that_waits_stays_with_its_effect_when_the_key_comes_free(site, agent, ledger, ref):
    gate = ledger.gate()
    ledger.answers(gate, Say())
    first = agent.begin(f"shop/plans/{ref}/cancel", None)
    ledger.wait_for(1)
    waiting = agent.begin(f"shop/plans/{ref}/cancel", "b")
    agent.wait_for("running", "b")
    agent.call(f"shop/plans/{ref}/resume", "c")
    gate.open()
    assert (waiting.result().content, len(ledger)) == (first.result().content, 2)


def test_a_call_is_neither_swallowed_nor_sent_while_its_undoing_is_in_doubt(
    site, agent, ledger, ref
):
    ledger.answers(Say(), DROP, Say())
    agent.call(f"shop/plans/{ref}/cancel", "a")
    unknown = agent.call(f"shop/plans/{ref}/resume", "b").headers["effect-id"]
    assert told(agent.call(f"shop/plans/{ref}/cancel", "a")) == "succeeded again"
    assert told(agent.call(f"shop/plans/{ref}/cancel", "c")) == "None in_progress"
    site.operator.post(f"/v1/effects/{unknown}/resolve", reason="Seen", **{"as": "succeeded"})
    assert told(agent.call(f"shop/plans/{ref}/cancel", "c")) == "succeeded now"


def test_an_erasure_neither_ends_nor_renews_a_window(site, agent, ledger):
    ledger.answers(DROP, Say())
    late = agent.call("shop/say", None, {"text": "late"}).headers["effect-id"]
    site.sql(
        "update effect_gateway.effects set deadline = now() - interval '2h' where id = %s", [late]
    )
    old = agent.call("shop/say", None, {"text": "old"}).headers["effect-id"]
    age(site, agent, 3601)
    site.operator.post(f"/v1/effects/{late}/resolve", reason="Seen", **{"as": "succeeded"})
    for each in (late, old):
        site.operator.post(f"/v1/effects/{each}/erase")
    assert told(agent.call("shop/say", None, {"text": "late"})) == "succeeded result_unavailable"
    assert told(agent.call("shop/say", None, {"text": "old"})) == "succeeded now"


def test_a_key_that_passes_back_to_an_earlier_effect_can_pass_on_again(site, agent, ledger):
    first = agent.call("shop/say", "a", {"text": "hi"}).headers["effect-id"]
    for key in "bac":
        age(site, agent, 3601)
        if key == "a":
            site.operator.post(f"/v1/effects/{first}/correct", reason="r", **{"as": "not-executed"})
        assert told(agent.call("shop/say", key, {"text": "hi"})) == "succeeded now"


def test_forgotten_repeats_can_be_recorded_in_their_order(site, agent, ledger, ref):
    def record(operation, key, **more):
        found = {"caller": agent.name, "tool": "shop", "as": "succeeded", "reason": "Seen"}
        body = found | {"operation": operation, "key": key, **more}
        return site.operator.request("POST", "/v1/effects/correct", json=body).status_code

    agent.call(f"shop/plans/{ref}/cancel", "a")
    assert [record("cancel", ref), record("resume", "b")] == [409, 400]
    assert [record("resume", "b", subject=ref), record("cancel", ref)] == [200, 200]
    assert (told(agent.call(f"shop/plans/{ref}/cancel", "c")), len(ledger)) == (
        "succeeded again",
        1,
    )


@pytest.mark.parametrize("name", [lambda n: [n], lambda n: "x" * 300 + n], ids=["list", "long"])
def test_any_value_is_a_subject_of_its_own(agent, ledger, ref, name):
    def set_(subject, value):
        return told(agent.call("shop/set", None, {"id": name(ref + subject), "value": value}))

    assert [set_("a", 1), set_("b", 1), set_("a", 1)] == ["succeeded now"] * 2 + ["succeeded again"]
    assert [set_("a", 2), set_("a", 1)] == ["succeeded now"] * 2


def test_a_header_key_that_was_told_cancelled_stays_so_after_the_window(site, agent, ledger):
    ledger.answers(Say(429), Say())
    agent.call("shop/say", "a", {"text": "hi"})
    agent.post("/v1/effects/cancel", tool="shop", key="a")
    for _ in range(2):
        assert told(agent.call("shop/say", "b", {"text": "hi", "to": 1})) == "cancelled cancelled"
        age(site, agent, 3601)
    assert told(agent.call("shop/say", "c", {"text": "hi", "to": 1})) == "succeeded now"
