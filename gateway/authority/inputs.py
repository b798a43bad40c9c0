"""The `input` document that a policy judges."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from gateway.model import bound_headers, exact_json
from gateway.model.call import Call, Role
from gateway.model.decisions import Question
from gateway.model.fields import field
from gateway.model.grants import Grant
from gateway.model.problems import invalid

_encode = msgspec.json.Encoder(decimal_format="number").encode
_MAX_CLAIMS_NESTING = 32
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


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


class Offer:
    """The grants that a call may use, worked out once for the calls that share them."""

    def __init__(self, role: Role, grants: Sequence[Grant], spent: frozenset[str]) -> None:
        offered = [grant for grant in grants if grant.id not in spent]
        limited = sorted({name for grant in offered for name in grant.fields})
        self.role, self.limited = role, [(name, field(name)) for name in limited]
        shown = [
            {
                "id": grant.id,
                "action": grant.action,
                "max": grant.max,
                "approve_over": grant.approve_over,
                "fields": sorted(grant.fields),
            }
            for grant in offered
        ]
        self.grants = msgspec.Raw(_encode(shown))


def document(
    question: Question, offer: Offer, now: datetime, local: dict[str, str | int] | None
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
            "action": call.action,
            "tool": call.tool,
            "operation": call.operation,
            "request": _request(call) if local else None,
            "numbers": {
                name: number
                for name, limited in offer.limited
                if (number := limited.number(call.content)) is not None
            },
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
        "body": content.body,
        # Only bound headers: a retry could change any other without being noticed.
        "headers": bound_headers.of(request, call.terms),
    }
