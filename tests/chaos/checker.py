"""Compares what callers were told with the tools' ledgers and the receipts.

It imports nothing of the gateway and does no I/O. Each rule yields a line for each breach.
"""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from tests.chaos.records import UNDO, Call, Effect, Intent, Landing, Receipt

NOT_DONE = {"pending", "released", "failed", "cancelled"}
NEVER_DONE = {"failed", "cancelled"}
# These say nothing of the key, or are answered before its payload is compared.
SILENT_ON_PAYLOAD = {"denied", "unauthenticated", "unavailable", "payload_mismatch"}
ORDINARY_PROBLEMS = {
    "in_progress",
    "outcome_unknown",
    "payload_mismatch",
    "tool_unreachable",
    "unavailable",
}


@dataclass(slots=True)
class Story:
    """Everything known of one key."""

    intent: Intent
    landings: list[Landing]
    arrivals: int
    effect: Effect | None
    writes: list[Receipt]
    dropped: bool  # its tool accepted a job for it, and never carried that out

    @property
    def calls(self) -> list[Call]:
        return self.intent.calls

    @property
    def state(self):
        return self.effect.state if self.effect else None

    def __str__(self):
        return f"{self.intent.ref} ({self.intent.tool}, {self.intent.caller})"


def check(evidence):
    """The breaches of each rule, by the rule's name."""
    told = stories(evidence)
    return {name: list(rule(told, evidence)) for name, rule in RULES.items()}


def stories(evidence):
    landings, writes = defaultdict(list), defaultdict(list)
    for landing in evidence.landings:
        landings[landing.ref].append(landing)
    for receipt in evidence.receipts:
        if receipt.revision is not None:
            writes[receipt.effect_id].append(receipt)
    effects = {effect.ref: effect for effect in evidence.effects}
    dropped = {job.ref for job in evidence.dropped}
    return [
        Story(
            intent,
            landings[intent.ref],
            evidence.arrivals[intent.ref],
            effect := effects.get(intent.ref),
            writes[effect.id] if effect else [],
            intent.ref in dropped,
        )
        for intent in evidence.intents
    ]


def duplicates(told, evidence):
    for story in told:
        answers = {call.landing_id for call in story.calls} - {None}
        if len(story.landings) > 1 and story.intent.tool != "repeat":
            yield f"{story} landed {len(story.landings)} times"
        elif len(answers) > 1:
            yield f"{story} has {len(answers)} different answers"
    for refunds in _refunds(told):
        if len(landed := [story for story in refunds if story.landings]) > 1:
            yield f"{landed[0]} and {landed[1]} both landed, under one business key"


def _refunds(told):
    """For each order, the different requests of which one is to land."""
    by_order = defaultdict(list)
    for story in told:
        if story.intent.operation == "refund":
            by_order[story.intent.order].append(story)
    return by_order.values()


def shown_to_another(told, evidence):
    for story in told:
        if len(callers := {call.caller for call in story.calls if call.landing_id}) > 1:
            yield f"{story} gave the tool's answer to {len(callers)} callers"


def lost(told, evidence):
    for story in told:
        acknowledged = any(call.succeeded or call.state == "succeeded" for call in story.calls)
        named = {call.landing_id for call in story.calls} - {None}
        if story.dropped:  # the gateway passed on the tool's 202, which names no entry
            acknowledged = bool(named)
        if acknowledged and not story.landings:
            yield f"{story} was reported as done, and is in no ledger"
        elif named - {landing.id for landing in story.landings}:
            yield f"{story} was answered with an entry that its ledger lacks"
        elif acknowledged and story.state != "succeeded":
            yield f"{story} was acknowledged, and ended as {story.state}"
        elif story.intent.approved and not any(w.type == "approved" for w in story.writes):
            yield f"{story} was approved, and has no receipt of it"


def never_done(told, evidence):
    """Only a tool's own false word excuses a false success, and only until it is corrected."""
    standing = {}  # by each effect that was signed as succeeded, whether that is uncorrected
    for line in evidence.signed:
        if line.state == "succeeded":
            standing[line.effect_id] = True
        elif line.type == "corrected":
            standing[line.effect_id] = False
    by_id = {story.effect.id: story for story in told if story.effect}
    for effect_id, stands in standing.items():
        story = by_id.get(effect_id)
        if story is None or (stands and not story.landings):
            yield f"{story or effect_id} is signed as succeeded, and is in no ledger"
        elif not story.dropped and any(write.type == "corrected" for write in story.writes):
            yield f"{story} was signed as succeeded too soon, though its tool had accepted no job"


def done_but_denied(told, evidence):
    for story in told:
        if not story.landings:
            continue
        landed = min(landing.time for landing in story.landings)
        if story.state is None or story.state in NOT_DONE:
            yield f"{story} landed, and ended as {story.state}"
        elif story.intent.cancelled:
            yield f"{story} landed, though its cancellation was confirmed"
        elif wrong := [w for w in story.writes if w.state in NOT_DONE and w.time > landed]:
            yield f"{story} had landed when a receipt called it {wrong[0].state}"
        elif wrong := [call for call in story.calls if _misled(call, story, landed)]:
            yield f"{story} landed, and its caller was told {wrong[0].state}"


def _misled(call, story, landed):
    if call.state not in NOT_DONE:
        return False
    if call.state in NEVER_DONE or landed < call.sent:
        return True
    # A mismatch describes another request, which recovery may be about to carry out.
    if call.state != "released" or call.problem == "payload_mismatch":
        return False
    # It may land afterwards, but only through another call that was not yet over.
    return not any(
        other is not call and (other.ended is None or other.ended > call.sent)
        for other in story.calls
    )


def after_revocation(told, evidence):
    revocations = {revocation.caller: revocation for revocation in evidence.revocations}
    recorded = {}
    for receipt in evidence.receipts:
        if receipt.type in ("grant_revoked", "caller_revoked", "user_revoked"):
            recorded.setdefault(receipt.caller, receipt)
    for caller in revocations.keys() - recorded.keys():
        yield f"the revocation of {caller} has no receipt"
    for story in told:
        revocation = revocations.get(story.intent.caller)
        receipt = recorded.get(story.intent.caller)
        if revocation is None or receipt is None:
            continue
        is_sql = story.intent.tool == "sql"
        later = [call for call in story.calls if call.sent > revocation.returned]
        if any(
            write.id > receipt.id or write.authority_version >= receipt.authority_version
            for write in story.writes
            if write.type in ("admitted", "permitted") or (is_sql and write.type == "succeeded")
        ):
            yield f"{story} was authorized after the revocation"
        elif is_sql and {landing.id for landing in story.landings} - revocation.sql_landings:
            yield f"{story} committed after the revocation had returned"
        elif any(call.succeeded for call in later):
            yield f"{story} gave its result to a call made after the revocation"
        elif len(later) == len(story.calls) and story.arrivals:
            yield f"{story} was first asked for after the revocation, and reached its tool"


def changed_payloads(told, evidence):
    for story in told:
        accepted = {landing.amount for landing in story.landings} | {
            call.amount
            for call in story.calls
            if call.effect_id and call.problem not in {*SILENT_ON_PAYLOAD, "cancelled"}
        }
        refused = {call.amount for call in story.calls if call.problem == "payload_mismatch"}
        if len(accepted) > 1:
            yield f"{story} was accepted with the amounts {sorted(accepted)}"
        elif accepted & refused:
            yield f"{story} was refused as a mismatch with its own payload"


def unapproved(told, evidence):
    for story in told:
        intent = story.intent
        limit = evidence.approve_over.get(intent.caller)
        needed = evidence.approvals_needed.get(intent.caller, 1)
        for landing in story.landings:
            had = sum(sent <= landing.time for sent in intent.approvals_sent.values())
            if intent.rejected:
                yield f"{story} was rejected, and landed"
            elif limit is not None and landing.amount > limit and had < needed:
                yield f"{story} landed with {had} of {needed} approvals"


def _with_undos(told):
    by_ref = {story.intent.ref: story for story in told}
    return [(story, by_ref.get(story.intent.ref + UNDO)) for story in told]


def falsely_undone(told, evidence):
    refs = {story.intent.ref for story in told}
    for landing in evidence.landings:
        if landing.ref.endswith(UNDO) and landing.ref not in refs:
            yield f"{landing.ref} landed, and nobody had asked for it"
    for story, undo in _with_undos(told):
        landed = min((each.time for each in undo.landings), default=None) if undo else None
        said = [call.ended for call in story.calls if call.problem == "undone"]
        said += [ended for _, ended, undone_by in story.intent.looks if undone_by]
        said += [call.ended for call in undo.calls if call.succeeded] if undo else []
        named = {undone_by for _, _, undone_by in story.intent.looks} - {None}
        if said and (landed is None or min(said) < landed):
            yield f"{story} was called undone, and its tool showed no undo"
        elif named and named != {undo.effect and undo.effect.id}:
            yield f"{story} was called undone by another effect than its undo"


def undo_forgotten(told, evidence):
    for story, undo in _with_undos(told):
        if not (known := [call.ended for call in undo.calls if call.succeeded] if undo else []):
            continue
        since = min(known)
        if any(write.type == "admitted" and write.time > since for write in story.writes):
            yield f"{story} was admitted again after its undo"
        elif any(call.succeeded and call.sent > since for call in story.calls):
            yield f"{story} was answered as a success after its undo"
        elif any(sent > since and not undone_by for sent, _, undone_by in story.intent.looks):
            yield f"{story} was shown as standing after its undo"


def stale_settings(told, evidence):
    for story in told:
        secret = evidence.secrets.get(story.intent.ref)
        if secret is None or not story.calls:
            continue
        first = min(call.sent for call in story.calls)
        if any(each.returned < first and each.secret > secret for each in evidence.reloads):
            yield f"{story} was first asked for after a reload, and had the secret from before it"


def over_budget(told, evidence):
    spent = Counter()
    for story in told:
        # A `repeat` tool is charged once, however often it runs.
        landings = story.landings[:1] if story.intent.tool == "repeat" else story.landings
        for landing in landings:
            month = time.strftime("%Y-%m", time.gmtime(_charged_at(story, landing)))
            spent[story.intent.caller, month] += landing.amount
    for (caller, month), amount in spent.items():
        if amount > evidence.budgets.get(caller, amount):
            yield f"{caller} spent {amount} of {evidence.budgets[caller]} in {month}"


def _charged_at(story, landing):
    """At the last admission that began afresh: a re-send keeps the reservation that it has."""
    charged, before = landing.time, None
    for write in story.writes:
        if write.type == "admitted" and before != "in_doubt":
            charged = write.time
        before = write.state
    return charged


def unrecorded(told, evidence):
    for story in told:
        writes = story.writes
        admissions = sum(write.type == "admitted" for write in writes)
        permits = sum(write.type == "permitted" for write in writes)
        ids = {call.effect_id for call in story.calls if call.problem != "unavailable"} - {None}
        if max(story.arrivals, len(story.landings)) > admissions:
            yield f"{story} reached its tool more often than its {admissions} admissions"
        elif story.intent.tool == "receiver" and len(story.landings) > permits:
            yield f"{story} committed without a permit"
        elif ids - {story.effect and story.effect.id}:
            yield f"{story} was answered under an effect id that the gateway has forgotten"
        elif [write.revision for write in writes] != list(range(1, len(writes) + 1)):
            yield f"{story} has receipts for the revisions {[w.revision for w in writes]}"
        elif story.state != (writes[-1].state if writes else None):
            yield f"{story} ended as {story.state}, which its last receipt does not say"
        elif any(
            before.state == "succeeded" != after.state and after.type != "corrected"
            for before, after in pairwise(writes)
        ):
            yield f"{story} had succeeded, and that changed with no correction"
        # A 202 that is reported late does contradict the record of a job that failed.
        elif any(write.type == "conflict" for write in writes) and not story.dropped:
            yield f"{story} has a conflict"


def left_in_doubt(told, evidence):
    revoked = {revocation.caller for revocation in evidence.revocations}
    for story in told:
        recoverable = story.intent.tool != "none" and story.intent.caller not in revoked
        if story.state == "in_doubt" and (recoverable or story.intent.tool in ("sql", "receiver")):
            yield f"{story} is in doubt"


def no_progress(told, evidence):
    for story in told:
        if story.state == "running":
            yield f"{story} is still running"
        elif story.intent.stuck:
            yield f"{story} is {story.state}, and its caller never got a final answer"
        elif story.intent.must_land and not story.landings:
            yield f"{story} had every right to succeed, and did not land"
        elif story.state == "pending" and story.writes[-1:] and _is_approved(story.writes[-1]):
            yield f"{story} was approved, and never carried out"
    for refunds in _refunds(told):
        if not any(story.landings or story.intent.stuck for story in refunds):
            yield f"{refunds[-1]} corrected a refused request, and did not land"
    successes = sum(story.state == "succeeded" for story in told)
    if successes < evidence.minimum_successes:
        yield f"only {successes} effects succeeded, of at least {evidence.minimum_successes}"


def _is_approved(write):
    return write.type == "approved" and not write.lacks_approvals


def takeovers(told, evidence):
    """For each silence, the seconds until another replica took its effect up. Sorted."""
    writes = {story.intent.ref: story.writes for story in told}
    later = [
        [write.time - silence.time for write in writes[silence.ref] if write.time > silence.time]
        for silence in evidence.silences
    ]
    return sorted(min(delays) for delays in later if delays)


def misjudged_leases(told, evidence):
    # The median, since one fault can hold up the recovery from another.
    delays = takeovers(told, evidence)
    if delays and (median := delays[len(delays) // 2]) > evidence.takeover_seconds:
        yield f"recovery typically began after {median:.1f} s, over {evidence.takeover_seconds}"
    deaths = [receipt.time for receipt in evidence.receipts if receipt.type == "owner_dead"]
    lease = evidence.lease_seconds
    for outage in evidence.outages:
        all_expired = outage.ended - outage.began > lease
        if all_expired and any(outage.began < at < outage.ended + lease for at in deaths):
            yield "a replica was declared dead before it had a lease's time to outlive an outage"


def surprises(told, evidence):
    yield from evidence.mishaps
    revoked = {revocation.caller for revocation in evidence.revocations}
    for story, undo in _with_undos(told):
        caller = story.intent.caller
        expected = set(ORDINARY_PROBLEMS)
        if undo:
            expected.add("undone")
        if caller in revoked:
            expected |= {"denied", "unauthenticated"}
        if caller in evidence.approve_over:
            expected |= {"approval_pending", "cancelled"}
        if story.intent.cancel_sent:
            expected.add("cancelled")
        if story.intent.operation == "refund":  # another request may have, or take, its key
            expected |= {"taken", "cancelled"}
        if story.intent.operation == "pay_out":
            expected.add("result_unavailable")
        if caller in evidence.budgets:
            expected.add("budget_exhausted")
        for call in story.calls:
            # What is not the gateway's own problem is a tool's answer, with the effect's state.
            if call.status and not (call.problem in expected if call.problem else call.state):
                yield f"{story} was answered {call.status} {call.problem}"


def broken_stream(told, evidence):
    stream = evidence.stream
    if stream is None:
        return
    if stream.complaint:
        yield f"the export does not verify: {stream.complaint}"
    if len(stream.exported) != len(evidence.receipts):
        yield f"{len(stream.exported)} of {len(evidence.receipts)} receipts were exported"
    if stream.followed != stream.exported:
        pairs = enumerate(zip(stream.followed, stream.exported, strict=False))
        shorter = min(len(stream.followed), len(stream.exported))
        at = next((index for index, (one, other) in pairs if one != other), shorter)
        yield f"the stream and the export differ from index {at}"


def missed_faults(told, evidence):
    for kind, missing in (evidence.faults_planned - evidence.faults_struck).items():
        yield f"{kind} missed {missing} of {evidence.faults_planned[kind]} times"


RULES = {
    "duplicates": duplicates,
    "acknowledged effects lost": lost,
    "signed as succeeded, but never done": never_done,
    "reported as not done, but done": done_but_denied,
    "admitted after a revocation": after_revocation,
    "changed payloads accepted": changed_payloads,
    "answers shown to another caller": shown_to_another,
    "landed without approval": unapproved,
    "called undone, but not undone": falsely_undone,
    "undone, but treated as standing": undo_forgotten,
    "old settings after a reload": stale_settings,
    "budgets exceeded": over_budget,
    "receipts wrong or missing": unrecorded,
    "recoverable, but left in doubt": left_in_doubt,
    "no progress after healing": no_progress,
    "recovery too slow or too hasty": misjudged_leases,
    "unexpected answers, exits or stalls": surprises,
    "stream or export wrong": broken_stream,
    "faults that did not strike": missed_faults,
}
