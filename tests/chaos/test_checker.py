"""Each way of breaking a promise is named by the checker, and sound histories are not."""

import ast
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from tests.chaos import checker, records
from tests.chaos.records import (
    Call,
    DroppedJob,
    Effect,
    Evidence,
    Intent,
    Landing,
    Outage,
    Receipt,
    Reload,
    Revocation,
    Signed,
    Silence,
    Stream,
)

STATES = {
    "permitted": "running",
    "admitted": "running",
    "approved": "pending",
    "conflict": "succeeded",
    "resolved": "succeeded",
    "corrected": "released",
}


def told(sent, state, status=200, problem=None, amount=5, landing_id=None, effect_id="e"):
    return Call(amount, sent, sent + 1, status, problem, state, effect_id, landing_id)


def history(*types, calls=None, landed=(10.5,), tool="none", final=None, **evidence):
    """One key. Its receipts are a second apart from time 10, as are their ids and revisions."""
    types = types or ("admitted", "succeeded")
    writes = [
        Receipt(10 + n, kind, 10 + n, 1, "agent", "e", n + 1, STATES.get(kind, kind))
        for n, kind in enumerate(types)
    ]
    calls = [told(10, "succeeded", landing_id=1)] if calls is None else calls
    marks = evidence.pop("marks", {})
    evidence.setdefault("signed", [Signed("e", write.type, write.state) for write in writes])
    return Evidence(
        intents=[Intent("r", "agent", tool, "k", 5, calls, **marks)],
        landings=[Landing(n + 1, "r", 5, time) for n, time in enumerate(landed)],
        effects=[Effect("e", "r", final or writes[-1].state)],
        receipts=writes,
        **evidence,
    )


def revoked(evidence, receipt_id=20, version=2, returned=20, sql_landings=(1,), of="grant"):
    receipt = Receipt(receipt_id, f"{of}_revoked", returned, version, "agent")
    return replace(
        evidence,
        receipts=sorted([*evidence.receipts, receipt], key=lambda each: each.id),
        revocations=[Revocation("agent", returned, frozenset(sql_landings))],
    )


def with_death(evidence, time):
    return replace(evidence, receipts=[*evidence.receipts, Receipt(99, "owner_dead", time, 1)])


def refunds(*histories):
    """Different requests for one order."""
    whole = Evidence()
    for n, each in enumerate(histories):
        (intent,), ref, effect_id = each.intents, f"r{n}", f"e{n}"
        calls = [replace(c, effect_id=c.effect_id and effect_id) for c in intent.calls]
        whole.intents.append(replace(intent, ref=ref, calls=calls, operation="refund", order="o"))
        whole.landings += [replace(landing, ref=ref) for landing in each.landings]
        whole.effects += [replace(effect, id=effect_id, ref=ref) for effect in each.effects]
        whole.receipts += [replace(receipt, effect_id=effect_id) for receipt in each.receipts]
    return whole


def shared(*calls):
    return history(calls=[SUCCESS, *calls], marks={"operation": "pay_out", "order": "o"})


def undone(first, undo=None):
    """An effect, and an undo of it that is asked for at time 20, lands, and is answered at 21."""
    undo = undo or history()
    later = {"effect_id": "u"}
    calls = [
        replace(c, sent=c.sent + 10, ended=c.ended + 10, **later) for c in undo.intents[0].calls
    ]
    first.intents.append(replace(undo.intents[0], ref="r-undo", caller="operator", calls=calls))
    first.landings += [replace(e, ref="r-undo", time=e.time + 10) for e in undo.landings]
    first.effects.append(Effect("u", "r-undo", undo.effects[0].state))
    first.receipts += [replace(e, time=e.time + 10, **later) for e in undo.receipts]
    return first


def looked_at(*looks):
    return history(marks={"looks": list(looks)})


def retried_when_undone(sent):
    return history(calls=[SUCCESS, told(sent, "succeeded", 410, "undone")])


def with_one_of_two(evidence):
    receipts = [replace(each, lacks_approvals=True) for each in evidence.receipts]
    return replace(evidence, receipts=receipts)


SUCCESS = told(10, "succeeded", landing_id=1)
RELEASE = told(10, "released", 503, "tool_unreachable")
SILENCE = Call(5, 9)
TWICE = ("admitted", "in_doubt", "admitted", "succeeded")
RETRIED = ("admitted", "released", "admitted", "succeeded")
APPROVED = ("pending", "approved", "admitted", "succeeded")
CLERK = {"approve_over": {"agent": 4}, "landed": [12.5]}
TREASURER = {"approvals_needed": {"agent": 2}, **CLERK}
ACCEPTED = told(10, "succeeded", 202)
CORRECTED = ("admitted", "succeeded", "corrected")
RUN_AGAIN = (*CORRECTED, "admitted", "succeeded")
DROPPED = {"dropped": [DroppedJob("r", 5, "e")]}
NEVER = {"calls": [ACCEPTED], "landed": [], **DROPPED}
REFUSED = history("admitted", "failed", calls=[told(10, "failed", 402)], landed=[])
TAKEN = Evidence(
    [Intent("r", "agent", "none", "k", 5, [told(12, None, 422, "taken", 5, None, None)])]
)

SOUND = {
    "a corrected request, and one too late": refunds(REFUSED, history(), TAKEN),
    "another caller is told that it is done": shared(
        replace(told(12, "succeeded", 410, "result_unavailable"), caller="other")
    ),
    "a refusal under a 200": history("admitted", "failed", calls=[told(10, "failed")], landed=[]),
    "a dropped job that is corrected": history(*CORRECTED, **NEVER),
    "a dropped job that runs again": history(
        *RUN_AGAIN, calls=[ACCEPTED, told(13, "succeeded", landing_id=1)], landed=[13.5], **DROPPED
    ),
    "a late 202, and a second correction": history(
        *CORRECTED, "conflict", "resolved", "corrected", **NEVER
    ),
    "a success": history(),
    "a repeat tool run twice": history(*TWICE, tool="repeat", landed=[10.5, 12.5]),
    "a release and a retry": history(
        *RETRIED, calls=[RELEASE, told(12, "succeeded", landing_id=1)], landed=[12.5]
    ),
    "a release and a twin with no answer": history(
        *RETRIED, calls=[SILENCE, RELEASE], landed=[12.5]
    ),
    "a changed payload refused": history(
        calls=[SUCCESS, told(12, "succeeded", 422, "payload_mismatch", amount=6)]
    ),
    "doubt with no recovery": history("admitted", "in_doubt", calls=[SILENCE]),
    "doubt of a revoked caller": revoked(history("admitted", "in_doubt", calls=[], tool="resend")),
    "a late settlement of an earlier admission": revoked(history(), receipt_id=10.5),
    "a SQL effect before the revocation": revoked(history(tool="sql")),
    "an approval": history(
        *APPROVED, marks={"approvals_sent": {"anna": 11}, "approved": True}, **CLERK
    ),
    "two approvals": history(
        *APPROVED, marks={"approvals_sent": {"anna": 11, "ben": 12}}, **TREASURER
    ),
    "one of two approvals": with_one_of_two(history("pending", "approved", calls=[], landed=[])),
    "a user's effect before the revocation": revoked(history(), of="user"),
    "an undo, and a retry": undone(retried_when_undone(22)),
    "looks around an undo": undone(looked_at((19, 20, None), (20, 22, None), (20, 21, "u"))),
    "a call from before a reload": history(reloads=[Reload(1, 10.2)], secrets={"r": 0}),
    "a call after a reload": history(reloads=[Reload(1, 9)], secrets={"r": 1}),
    "a prompt takeover": history(silences=[Silence("r", 10.2)]),
    "a death well after an outage": with_death(history(outages=[Outage(20, 22)]), 23.5),
    "a budget spent exactly": history(budgets={"agent": 5}),
    "a stream equal to the export": history(stream=Stream([1, 2], [1, 2], None)),
}

BROKEN = {
    "answers shown to another caller": [shared(replace(SUCCESS, caller="other"))],
    "duplicates": [
        refunds(REFUSED, history(), history()),
        undone(history(), history(*TWICE, landed=[10.5, 12.5])),
        history(*TWICE, landed=[10.5, 12.5]),
        history(*RUN_AGAIN, "conflict", landed=[13.5, 13.6], **DROPPED),
        history(
            *TWICE,
            tool="repeat",
            landed=[10.5, 12.5],
            calls=[SUCCESS, told(14, "succeeded", landing_id=2)],
        ),
    ],
    "acknowledged effects lost": [
        history("admitted", "in_doubt", landed=[]),
        history(*CORRECTED, landed=[], **DROPPED),
        history(calls=[told(10, "succeeded", landing_id=7)]),
        history("admitted", "in_doubt"),
        history(marks={"approved": True}),
    ],
    "signed as succeeded, but never done": [
        history(landed=[], calls=[]),
        history(**NEVER),
        history(*RUN_AGAIN, **NEVER),
        history(*CORRECTED, "conflict", **NEVER),
        history(*CORRECTED, landed=[], calls=[]),
        history(*RUN_AGAIN, landed=[13.5], calls=[]),
        history(*CORRECTED, signed=history().signed, **NEVER),
        history(signed=[Signed("forgotten", "succeeded", "succeeded")]),
    ],
    "reported as not done, but done": [
        history(*CORRECTED, calls=[], **DROPPED),
        history("admitted", "released", calls=[]),
        history(*RETRIED, calls=[]),
        history(calls=[SUCCESS, told(12, "released", 503, "tool_unreachable")]),
        history(calls=[RELEASE]),
        history(marks={"cancelled": True}),
        history(calls=[told(8, "failed", 402), SUCCESS]),
    ],
    "admitted after a revocation": [
        revoked(history(), receipt_id=9),
        revoked(history(), version=1),
        revoked(history(), receipt_id=9, of="user"),
        revoked(history("admitted", "permitted", "succeeded", tool="receiver"), receipt_id=10.5),
        revoked(history(tool="sql"), receipt_id=10.5),
        revoked(history(tool="sql"), sql_landings=()),
        revoked(history(calls=[SUCCESS, told(21, "succeeded", landing_id=1)])),
        revoked(history(calls=[SILENCE], arrivals=Counter(r=1)), returned=8),
        replace(revoked(history()), receipts=history().receipts),
    ],
    "changed payloads accepted": [
        history(calls=[SUCCESS, told(12, "succeeded", amount=6, landing_id=1)]),
        history(calls=[SILENCE, told(12, "running", 409, "in_progress", amount=6)]),
        history(calls=[SUCCESS, told(12, "succeeded", 422, "payload_mismatch")]),
    ],
    "landed without approval": [
        history(*APPROVED, **CLERK),
        history(*APPROVED, marks={"approvals_sent": {"anna": 13}}, **CLERK),
        history(*APPROVED, marks={"approvals_sent": {"anna": 11}, "rejected": True}, **CLERK),
        history(*APPROVED, marks={"approvals_sent": {"anna": 11}}, **TREASURER),
        history(*APPROVED, marks={"approvals_sent": {"anna": 11, "ben": 13}}, **TREASURER),
    ],
    "called undone, but not undone": [
        looked_at((12, 13, "u")),
        undone(looked_at((19, 20, "u"))),
        undone(looked_at((22, 23, "another"))),
        undone(retried_when_undone(19)),
        undone(retried_when_undone(22), REFUSED),
        undone(history(), history(landed=[11.5])),
        replace(history(), landings=undone(history()).landings),
    ],
    "undone, but treated as standing": [
        undone(looked_at((22, 23, None))),
        undone(history(calls=[SUCCESS, told(22, "succeeded", landing_id=1)])),
        undone(history(*TWICE[:2] * 6, *TWICE[2:], tool="repeat")),
    ],
    "old settings after a reload": [history(reloads=[Reload(1, 9)], secrets={"r": 0})],
    "budgets exceeded": [history(budgets={"agent": 4})],
    "receipts wrong or missing": [
        history(arrivals=Counter(r=2)),
        history(calls=[SUCCESS, told(8, "running", 409, "in_progress", effect_id="forgotten")]),
        replace(history(*TWICE), receipts=history(*TWICE).receipts[2:]),
        history("admitted", final="succeeded"),
        history("admitted", "succeeded", "in_doubt", calls=[]),
        history("admitted", "conflict"),
        history(tool="receiver"),
    ],
    "recoverable, but left in doubt": [
        history("admitted", "in_doubt", calls=[], tool="probe"),
        history("admitted", "in_doubt", calls=[], tool="resend"),
        revoked(history("admitted", "in_doubt", calls=[], tool="sql")),
        revoked(history("admitted", "permitted", "in_doubt", calls=[], tool="receiver")),
    ],
    "no progress after healing": [
        history("admitted", calls=[]),
        history(marks={"stuck": True}),
        history("admitted", "released", calls=[], landed=[], marks={"must_land": True}),
        history("pending", "approved", calls=[], landed=[]),
        history(minimum_successes=2),
        refunds(REFUSED, TAKEN),
    ],
    "recovery too slow or too hasty": [
        history(silences=[Silence("r", 10.2)], takeover_seconds=0.5),
        with_death(history(outages=[Outage(20, 22)]), 22.5),
    ],
    "unexpected answers, exits or stalls": [
        history(calls=[SUCCESS, told(12, "succeeded", 410, "result_unavailable")]),
        history(mishaps=["a replica exited with 1"]),
        history(calls=[SUCCESS, told(12, None, 500, effect_id=None)]),
        history(calls=[SUCCESS, told(12, "succeeded", 403, "denied")]),
    ],
    "stream or export wrong": [
        history(stream=Stream([2, 1], [1, 2], None)),
        history(stream=Stream([1], [1, 2], None)),
        history(stream=Stream([1], [1], None)),
        history(stream=Stream([1, 2], [1, 2], "bad signature")),
    ],
    "faults that did not strike": [
        history(faults_planned=Counter(revoke=2), faults_struck=Counter(revoke=1))
    ],
}


def broken_rules(evidence):
    return [rule for rule, breaches in checker.check(evidence).items() if breaches]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_history_breaks_no_rule(name):
    assert broken_rules(SOUND[name]) == []


@pytest.mark.parametrize("rule", checker.RULES)
def test_each_breach_is_named_by_its_rule_alone(rule):
    assert [broken_rules(each) for each in BROKEN[rule]] == [[rule]] * len(BROKEN[rule])


@pytest.mark.parametrize(
    ("between", "broken"), [("released", []), ("in_doubt", ["budgets exceeded"])]
)
def test_a_budget_counts_in_the_month_of_its_reservation(between, broken):
    """The second key is first admitted in January 1970, and is admitted again in February."""
    evidence, february = history(budgets={"agent": 5}), 31 * 86400
    late = history("admitted", between, "admitted", "succeeded", calls=[])
    evidence.intents.append(replace(late.intents[0], ref="s"))
    evidence.effects.append(Effect("f", "s", "succeeded"))
    evidence.landings.append(Landing(2, "s", 5, february + 1))
    evidence.receipts += [
        replace(each, effect_id="f", time=each.time - 12 + february) for each in late.receipts
    ]
    assert broken_rules(evidence) == broken


@pytest.mark.parametrize("module", [checker, records])
def test_the_checker_knows_nothing_of_the_gateway(module):
    nodes = list(ast.walk(ast.parse(Path(module.__file__).read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert imported <= {"collections", "dataclasses", "itertools", "time", "tests.chaos.records"}
