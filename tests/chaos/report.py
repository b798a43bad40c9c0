"""A run's figures, and the whole story of the first keys that broke a rule."""

from collections import Counter

from tests.chaos import checker
from tests.chaos.records import UNDO

_LINES_PER_RULE = 5


def figures(evidence):
    """What the run exercised. A rule that nothing put to the test proves nothing."""
    calls = [call for intent in evidence.intents for call in intent.calls]
    problems = Counter(call.problem for call in calls)
    states = Counter(effect.state for effect in evidence.effects)
    receipts = Counter(receipt.type for receipt in evidence.receipts)
    doubted = {receipt.effect_id for receipt in evidence.receipts if receipt.state == "in_doubt"}
    corrected = {receipt.effect_id for receipt in evidence.receipts if receipt.type == "corrected"}
    landed = {landing.ref for landing in evidence.landings}
    undos = {each.id for each in evidence.effects if each.ref.endswith(UNDO)}
    landed_for = Counter(intent.caller for intent in evidence.intents if intent.ref in landed)
    return {
        "keys": len(evidence.intents),
        "calls": len(calls),
        "calls without an answer": sum(call.ended is None for call in calls),
        "effects that succeeded": states["succeeded"],
        "effects that the tool refused": states["failed"],
        "effects once in doubt": len(doubted),
        "permits for the receiver tool": receipts["permitted"],
        "effects resolved by the operator": receipts["resolved"],
        "effects left in doubt (recovery none, or revoked)": states["in_doubt"],
        "failures reported under a 2xx": evidence.failures_under_2xx,
        "jobs dropped after a 202": len(evidence.dropped),
        "records corrected by the operator": receipts["corrected"],
        "corrected effects that then succeeded": sum(
            effect.id in corrected and effect.state == "succeeded" for effect in evidence.effects
        ),
        "changed payloads refused": problems["payload_mismatch"],
        "keys added to an effect that had begun": receipts["key_added"],
        "business keys passed on to a corrected request": receipts["replaced"],
        "superseded keys that ran again": sum(
            intent.ref.endswith("-3") and intent.operation == "cancel" and intent.ref in landed
            for intent in evidence.intents
        ),
        "calls that met another caller's effect": problems["result_unavailable"],
        "keys cancelled by their caller": receipts["cancelled"],
        "revocations": len(evidence.revocations),
        "revocations of users": receipts["user_revoked"],
        "effects for users": sum(landed_for[user] for user in evidence.users),
        "calls denied": problems["denied"] + problems["unauthenticated"],
        "approvals": receipts["approved"],
        "effects that landed with two approvals": sum(
            len(intent.approvals_sent) == 2 and intent.ref in landed for intent in evidence.intents
        ),
        "effects left with one of two approvals": sum(
            len(intent.approvals_sent) == 1 and intent.caller in evidence.approvals_needed
            for intent in evidence.intents
        ),
        "rejections": receipts["rejected"],
        "calls over budget": problems["budget_exhausted"],
        "effects undone": sum(ref.endswith(UNDO) for ref in landed),
        "requests for those undos": sum(
            len(intent.calls) for intent in evidence.intents if intent.ref.endswith(UNDO)
        ),
        "undos once in doubt": len(undos & doubted),
        "retries of an undone key": problems["undone"],
        "reloads": len(evidence.reloads),
        "owners declared dead": receipts["owner_dead"],
        "receipts": len(evidence.receipts),
        "faults": evidence.faults_struck.total(),
    }


def report(result):
    evidence = result.evidence
    told = checker.stories(evidence)
    takeovers = checker.takeovers(told, evidence) or [0]
    rows = [
        *figures(evidence).items(),
        *((f"  {kind}", count) for kind, count in sorted(evidence.faults_struck.items())),
        ("seconds until recovery began, median", round(takeovers[len(takeovers) // 2], 1)),
        ("seconds until recovery began, longest", round(takeovers[-1], 1)),
        ("longest freeze, seconds", round(result.longest_freeze_seconds, 1)),
        ("seconds", round(result.seconds)),
    ]
    lines = [f"{name:<52}{value:>9,}" for name, value in rows] + [""]
    for rule, breaches in result.breaches.items():
        lines.append(f"{rule:<52}{len(breaches):>9,}")
        lines += [f"  {breach}" for breach in breaches[:_LINES_PER_RULE]]
    first = {breaches[0].split()[0] for breaches in result.broken.values()}
    for story in told:
        if story.intent.ref in first:
            lines += ["", f"{story}:", *_timeline(story)]
    return "\n".join(lines)


def _timeline(story):
    events = [(landing.time, str(landing)) for landing in story.landings]
    events += [(write.time, str(write)) for write in story.writes]
    events += [(call.sent, str(call)) for call in story.calls[:20]]
    start = min(time for time, _ in events)
    return [f"  {time - start:8.3f}  {event}" for time, event in sorted(events)]
