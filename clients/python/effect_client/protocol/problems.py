"""The gateway's own answers: a closed catalogue that the gateway and its clients share."""

from enum import StrEnum
from typing import Self


class Next(StrEnum):
    """What a caller should do about a problem."""

    FIX_REQUEST = "fix_request"
    RETRY_SAME_KEY = "retry_same_key"
    AWAIT_RESOLUTION = "await_resolution"
    STOP = "stop"


class Code(StrEnum):
    """A problem's `code`, with its HTTP status and its advice."""

    status: int
    next: Next

    def __new__(cls, value: str, status: int, advice: Next) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.status = status
        member.next = advice
        return member

    KEY_MISSING = "key_missing", 400, Next.FIX_REQUEST
    KEY_INVALID = "key_invalid", 400, Next.FIX_REQUEST
    REQUEST_INVALID = "request_invalid", 400, Next.FIX_REQUEST
    UNAUTHENTICATED = "unauthenticated", 401, Next.FIX_REQUEST
    DENIED = "denied", 403, Next.STOP
    NOT_FOUND = "not_found", 404, Next.FIX_REQUEST
    REQUEST_TIMEOUT = "request_timeout", 408, Next.RETRY_SAME_KEY
    IN_PROGRESS = "in_progress", 409, Next.RETRY_SAME_KEY
    APPROVAL_PENDING = "approval_pending", 409, Next.RETRY_SAME_KEY
    RUN_SUPERSEDED = "run_superseded", 409, Next.STOP
    CONFLICT = "conflict", 409, Next.STOP
    CANCELLED = "cancelled", 410, Next.STOP
    UNDONE = "undone", 410, Next.STOP
    RESULT_UNAVAILABLE = "result_unavailable", 410, Next.STOP
    TOO_LARGE = "too_large", 413, Next.FIX_REQUEST
    PAYLOAD_MISMATCH = "payload_mismatch", 422, Next.STOP
    BUDGET_EXHAUSTED = "budget_exhausted", 429, Next.RETRY_SAME_KEY
    OUTCOME_UNKNOWN = "outcome_unknown", 502, Next.AWAIT_RESOLUTION
    TOOL_UNREACHABLE = "tool_unreachable", 503, Next.RETRY_SAME_KEY
    UNAVAILABLE = "unavailable", 503, Next.RETRY_SAME_KEY
