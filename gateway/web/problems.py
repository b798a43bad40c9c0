"""The gateway's own answers, as RFC 9457 problems."""

import logging
from typing import Any

import msgspec

from effect_client.protocol.problems import Next
from gateway.config.profiles.sdk_errors import SdkErrors
from gateway.model.errors import GatewayError
from gateway.model.messages import Answer
from gateway.model.problems import Code, Problem
from gateway.store.postgres.errors import StatementRefused, StoreError
from gateway.telemetry.repeats import is_news

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"

# An SDK retries within two seconds, which is no use to these.
_NOT_SOON = (Code.APPROVAL_PENDING, Code.BUDGET_EXHAUSTED)


def from_error(error: Exception) -> Problem:
    """Whatever went wrong, the safe advice is the same key again."""
    problem = error if isinstance(error, Problem) else _unavailable(error)
    # Their frames hold the request, and often the error too, which no reference count would free.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return problem


def _unavailable(error: Exception) -> Problem:
    if type(error) is StatementRefused or not isinstance(error, StoreError):
        if is_news(type(error), str(error)[:200]):
            if isinstance(error, GatewayError):
                log.error("a request failed. %s", error)
            else:
                log.error("a request failed", exc_info=error)
        return Problem(Code.UNAVAILABLE, "The gateway met an error. Retry with the same key.")
    log.debug("a request met the database away: %s", error)
    detail = "The gateway cannot use its database just now. Retry with the same key."
    return Problem(Code.UNAVAILABLE, detail)


def answer(problem: Problem, errors: SdkErrors | None = None) -> Answer:
    code, effect = problem.code, problem.effect
    status = errors.status_by_code.get(code, code.status) if errors else code.status
    headers = [("content-type", MEDIA_TYPE), ("effect-problem", code)]
    document: dict[str, Any] = {
        "type": f"urn:effect-gateway:problem:{code}",
        "title": code.replace("_", " ").capitalize(),
        "status": status,
        "code": code,
        "next": code.next,
        "detail": problem.detail,
        # Some SDKs take any JSON without this member for a success, whatever its status.
        "error": {"code": code, "message": problem.detail},
    }
    if effect is not None:
        headers += effect.headers
        document |= {"effect_id": effect.id, "state": effect.state}
        document |= {"undone_by": effect.undone_by} if effect.undone_by else {}
    document |= {name: value for name, value in problem.members.items() if value is not None}
    if code.next is Next.RETRY_SAME_KEY:
        headers.append(("retry-after", str(problem.retry_after_seconds)))
    if code is Code.UNAUTHENTICATED:
        headers.append(("www-authenticate", "Bearer"))
    if errors is not None:
        document |= errors.members(problem)
    if errors is not None and errors.retry_header:
        # Left to themselves, the SDKs repeat any 409 or 5xx.
        retry = code.next is Next.RETRY_SAME_KEY and code not in _NOT_SOON
        headers.append((errors.retry_header, "true" if retry else "false"))
    return Answer(status, tuple(headers), msgspec.json.encode(document))
