"""What the engine needs of every kind of tool."""

import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Protocol

from msgspec import Struct

from gateway.config.tools import BaseTool
from gateway.engine.capacity import Slot
from gateway.model.call import Call
from gateway.model.changes.outcomes import Outcome
from gateway.model.effect import Effect, Recovery
from gateway.model.messages import Answer, Headers, Request
from gateway.model.probes import LookUp
from gateway.tools.http_client import SendState
from gateway.tools.redaction import Redactors
from gateway.tools.responses import BodyStream


class Attempt(Struct, frozen=True):
    request: Request  # as it is to leave
    effect: Effect  # as it was claimed
    deadline: float  # on the monotonic clock
    slot: Slot
    may_send: Callable[[], bool] = lambda: True  # asked just before the first byte
    call: Call | None = None  # None for a request of the gateway's own, such as a probe

    @property
    def key(self) -> str | None:
        """What the tool is sent. While observing that is the caller's own key, if it has one."""
        if self.effect.terms.observed and self.call is not None:
            return self.call.own_key
        return self.effect.upstream_key

    def marks(self, key_header: str) -> Headers:
        keyed = ((key_header, self.key),) if self.key else ()
        return *keyed, ("effect-id", self.effect.id)

    def sending(self) -> SendState:
        """It waits for a credential for half of its time: sent later, it could end in doubt."""
        now = time.monotonic()
        left = min(self.effect.terms.timeout_seconds, self.deadline - now)
        return SendState(
            lambda: time.monotonic() < self.deadline and self.may_send(),
            credential_by=now + left / 2,
        )


class AttemptResult(Struct, frozen=True):
    outcome: Outcome
    rest: BodyStream | None = None
    receiver_outcome: str | None = None  # what a receiver tool says beside its answer
    guards_all: bool = False  # it says that no call with a ticket runs outside the protocol
    recorded: Effect | None = None  # set where the tool's own transaction has settled the effect


class Carrier(Protocol):
    @property
    def tool(self) -> BaseTool: ...

    @property
    def redactors(self) -> Redactors:
        """They take the tool's credentials out of its answers, also when those are replayed."""

    async def attempt(self, attempt: Attempt) -> AttemptResult:
        """Send an effect once, and end by its deadline. Whatever the tool does is an outcome."""

    async def read(self, call: Call, slot: Slot) -> tuple[Answer, BodyStream | None]:
        """Pass a read through. Raises the problem where there is no answer."""

    async def look_up(
        self, effect: Effect, probe: LookUp | None, slot: Slot, now: datetime
    ) -> Outcome | None:
        """Ask whether an effect in doubt happened. None where the tool does not say.

        `probe` is None unless the operation has one. An outcome in doubt means that the tool has
        answered, and that no later answer of its own could be believed.
        """

    async def close(self) -> None: ...


# By tool, and by the recovery that an effect was accepted under. One that is missing means that
# the tool has since become another kind.
Carriers = Mapping[tuple[str, Recovery], Carrier]
