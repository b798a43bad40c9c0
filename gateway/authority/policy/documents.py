"""The `input` document that a policy judges, and the decision that it gives back."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from gateway.model.call import Call
from gateway.model.decisions import Decision, Question, Rule, deny
from gateway.model.grants import Numbers, deciding_grants
from gateway.model.problems import invalid
from gateway.model.request import exact_json, fingerprint
from gateway.model.request.fields import field
from gateway.store.authority_snapshot import CallerState

_encode = msgspec.json.Encoder(decimal_format="number").encode
_MAX_CLAIMS_NESTING = 32
_MAX_REASON_LENGTH = 2000
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
UNDEFINED = deny(Rule.UNDEFINED, "The policy makes no decision on this call, so it is refused.")


def claims(payload: bytes) -> bytes:
    """A token's claims as they are stored and judged: strict JSON, with exact numbers."""
    value = exact_json.parse(payload, _MAX_CLAIMS_NESTING)
    if not isinstance(value, dict):
        raise invalid("The claims are not a JSON object.")
    return exact_json.canonical(value)


def local_time(now: datetime, timezone: str) -> dict[str, str | int]:
    """Wasm has no `time.*` built-ins, and daylight saving is more than arithmetic."""
    local = now.astimezone(UTC if timezone == "UTC" else ZoneInfo(timezone))
    return {
        "date": local.date().isoformat(),
        "weekday": _WEEKDAYS[local.weekday()],
        "hour": local.hour,
        "minute": local.minute,
    }


class OfferedGrants:
    """A caller's grants as they bear on one action, worked out once for the calls to it."""

    def __init__(self, caller: CallerState, actions: Sequence[str], spent: frozenset[str]) -> None:
        """The limits of all these actions hold, and the first is the call's own."""
        self.role, action = caller.role, actions[0]
        groups = (
            one for each in actions for one in deciding_grants(each, caller.grants, caller.ended)
        )
        self.deciding = list({group[0].id: group for group in groups}.values())
        self.damaged = [grant for grants in self.deciding for grant in grants if grant.unreadable]
        self.needed = {name for grants in self.deciding for one in grants for name in one.fields}
        self.covers: dict[str | None, bool] = {one.id: one.covers(action) for one in caller.grants}
        deciding = {grant.id for grants in self.deciding for grant in grants}
        offered = [grant for grant in caller.grants if grant.id not in spent]
        self.limited = sorted({name for grant in offered for name in grant.fields})
        shown = [
            {
                "id": grant.id,
                "action": grant.action,
                "max": grant.max,
                "approve_over": grant.approve_over,
                "fields": sorted(grant.fields),
                "overridden": grant.id not in deciding and self.covers[grant.id],
            }
            for grant in offered
        ]
        self.grants = msgspec.Raw(_encode(shown))


def numbers(call: Call, names: Iterable[str]) -> Numbers:
    content, found = call.content, {}
    for name in names:
        if name not in content.numbers:
            content.numbers[name] = field(name).number(content)
        if (number := content.numbers[name]) is not None:
            found[name] = number
    return found


def document(
    question: Question, offer: OfferedGrants, now: datetime, local: dict[str, str | int] | None
) -> bytes:
    """Without `local`, it is the short form for the default policy, and has no request either."""
    call, approval = question.call, question.approval
    return _encode(
        {
            "phase": question.phase,
            "time": int(now.timestamp()),
            "local_time": local,
            "caller": {
                "name": call.identity.caller,
                "role": offer.role,
                "claims": msgspec.Raw(call.identity.claims or b"{}"),
            },
            "user": call.identity.user_name,
            "action": call.action,
            "tool": call.tool,
            "operation": call.operation,
            "request": _request(call) if local else None,
            "numbers": numbers(call, offer.limited),
            "grants": offer.grants,
            "approval": approval and {"by": approval.by, "time": int(approval.at.timestamp())},
        }
    )


def _request(call: Call) -> dict[str, Any]:
    request, content = call.request, call.content
    return {
        "method": request.method,
        "path": request.path or "/",
        "params": content.path,
        "query": content.query,
        "media_type": content.media_type,
        "body": content.body_for_policy,
        **({"args": content.args} if content.graphql else {}),
        # Only bound headers: a retry could change any other without being noticed.
        "headers": fingerprint.bound_headers(request, call.terms),
    }


def decision_from(value: Any) -> Decision:
    """Read the value of `data.effects.decision`. Whatever is malformed denies."""
    if isinstance(value, bool):
        return Decision(value)
    try:
        decision = msgspec.convert(value, Decision)
    except (msgspec.ValidationError, UnicodeError) as error:
        return _malformed(str(error))
    if decision.rule is not None and decision.rule.startswith("gateway."):
        # The engine acts on those names: it ends recovery for a revoked caller, for one.
        return _malformed("rules named gateway.* are the gateway's own")
    if decision.limited_by or decision.approvers or decision.needs:
        return _malformed("`limited_by`, `approvers` and `needs` are the gateway's own")
    if decision.reason is None:
        return decision
    return msgspec.structs.replace(decision, reason=_one_line(decision.reason))


def _malformed(fault: str) -> Decision:
    return deny(Rule.POLICY_ERROR, f"The policy's decision is malformed: {_one_line(fault)}.")


def _one_line(text: str) -> str:
    """A policy may quote the request, and its words are stored and shown."""
    text = text[:_MAX_REASON_LENGTH]
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else " " for each in text)
