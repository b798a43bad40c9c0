"""When to ask again, and where. No I/O."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import httpx

from effect_client import errors
from effect_client._calls.plans import NoResponse, Plan, Request, Send, Sleep
from effect_client.errors import EffectError, GatewayUnreachable
from effect_client.messages import Answer
from effect_client.protocol.problems import Next

log = logging.getLogger("effect_client")

# Past the gateway's default `attach_seconds`, so that it answers before we give up on it.
TRY_SECONDS = 35.0
DEADLINE_SECONDS = 90.0

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0
# A try with less time would mostly be cut short, and turn a known outcome into an unknown one.
_MIN_TRY_SECONDS = 0.25
_LONG_POLL_SECONDS = 20.0

# How one try ended: with the tool's answer, with a problem of the gateway's, or with neither.
Reply = Answer | EffectError | NoResponse


class RetryAction(Enum):
    FINISH = auto()
    RETRY = auto()  # any replica would say the same, so pause first
    FAIL_OVER = auto()  # another replica may do better at once


class Gateways:
    """The replicas of one gateway, and how long to wait for them.

    Calls start at the replica that last worked.
    """

    def __init__(
        self,
        urls: str | Sequence[str],
        try_seconds: float,
        deadline_seconds: float,
        wait_for_approval: bool | None,
    ) -> None:
        self.wait_for_approval = wait_for_approval
        given = urls.split(",") if isinstance(urls, str) else urls
        self.addresses = [_address(url) for url in given]
        if not self.addresses:
            raise ValueError("Give at least one address of the gateway.")
        self._try_seconds = positive("try_seconds", try_seconds)
        self.deadline_seconds = positive("deadline_seconds", deadline_seconds)
        # How long the gateway may hold a request open, so that its answer still comes in time.
        self.long_poll_seconds = min(_LONG_POLL_SECONDS, try_seconds / 2, deadline_seconds / 2)
        self._current = 0

    def send_with_retries(
        self, request: Request, deadline_seconds: float, decide: Callable[[Reply], RetryAction]
    ) -> Plan[Reply]:
        """Send until `decide` says FINISH or no time is left. Returns the last reply."""
        deadline = time.monotonic() + positive("deadline_seconds", deadline_seconds)
        index, failures, backoff = self._current, 0, _FIRST_PAUSE_SECONDS
        while True:
            address = self.addresses[index]
            timeout = min(self._try_seconds, deadline - time.monotonic())
            response = yield Send(address, request, max(timeout, _MIN_TRY_SECONDS))
            reply: Reply = (
                (problem_in(response) or response) if isinstance(response, Answer) else response
            )
            action = decide(reply)
            if action is RetryAction.FINISH:
                return reply
            if action is RetryAction.FAIL_OVER:
                failures += 1
                index = self._current = (index + 1) % len(self.addresses)
            pause = 0.0
            if action is RetryAction.RETRY or failures % len(self.addresses) == 0:
                pause = max(_retry_after(response), random.uniform(backoff / 2, backoff))
                backoff = min(backoff * 2, _LONGEST_PAUSE_SECONDS)
            spare = deadline - time.monotonic() - _MIN_TRY_SECONDS
            if spare <= 0 or (pause and _retry_after(response) > spare):
                return reply
            log.info("asking again in %.1f s after %s: %s", pause, address, describe(reply))
            yield Sleep(min(pause, spare))

    def ask(
        self,
        request: Request,
        deadline_seconds: float | None = None,
        decide: Callable[[Reply], RetryAction] | None = None,
    ) -> Plan[Any]:
        """The JSON from one of the gateway's own routes, all of which are safe to repeat."""
        seconds = self.deadline_seconds if deadline_seconds is None else deadline_seconds
        reply = yield from self.send_with_retries(request, seconds, decide or default_action)
        if isinstance(reply, EffectError):
            raise reply
        if isinstance(reply, Answer) and reply.status_code == 200:
            with suppress(ValueError):
                return reply.json()
        raise self.unreachable(reply)

    def unreachable(self, reply: Reply) -> GatewayUnreachable:
        where = ", ".join(self.addresses)
        return GatewayUnreachable(f"No gateway answered at {where}: {describe(reply)}")


def default_action(reply: Reply) -> RetryAction:
    if isinstance(reply, NoResponse):
        return RetryAction.FAIL_OVER
    if isinstance(reply, Answer):
        return RetryAction.FAIL_OVER if is_proxy_failure(reply) else RetryAction.FINISH
    if reply.next != Next.RETRY_SAME_KEY:
        return RetryAction.FINISH
    return RetryAction.FAIL_OVER if reply.status_code == 503 else RetryAction.RETRY


def is_proxy_failure(answer: Answer) -> bool:
    """As from a load balancer, which may have passed the request on before it gave up."""
    return answer.effect_id is None and answer.status_code >= 500


def problem_in(answer: Answer) -> EffectError | None:
    """Only the header tells the gateway's problems from a tool's."""
    if not (code := answer.headers.get("effect-problem")):
        return None
    members: dict[str, Any] = {}
    with suppress(ValueError, TypeError):  # the answer to a HEAD has no body
        members = dict(answer.json())
    kind = errors.type_of(code, str(members.get("next")))
    error = kind(str(members.get("detail", f"The gateway answered {code}.")))
    error.code, error.next, error.members = code, str(members.get("next", kind.next)), members
    error.status_code = answer.status_code
    error.effect_id, error.state = answer.effect_id, answer.state
    return error


def describe(reply: Reply) -> str:
    if isinstance(reply, Answer):
        who = "the tool" if reply.effect_id else "something other than the gateway"
        return f"{who} answered {reply.status_code}."
    return f"{reply.cause}." if isinstance(reply, NoResponse) else reply.detail


def positive(name: str, seconds: float) -> float:
    if not seconds > 0:
        raise ValueError(f"{name} must be more than 0.")
    return seconds


def _retry_after(response: Answer | NoResponse) -> float:
    given = response.headers.get("retry-after", "") if isinstance(response, Answer) else ""
    return float(given) if given.isdecimal() else 0


def _address(url: str) -> str:
    with suppress(httpx.InvalidURL):
        parsed = httpx.URL(url.strip())
        extras = parsed.query or parsed.fragment or parsed.userinfo
        if parsed.scheme in ("http", "https") and parsed.host and not extras:
            return str(parsed).rstrip("/")
    raise ValueError(
        "A gateway's address looks like http://127.0.0.1:8470, with no user, query or fragment."
    )
