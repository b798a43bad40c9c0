"""What observe mode has on record of a call."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from gateway.model.effect import Effect
from gateway.model.states import State


class Would(StrEnum):
    """What enforcing would have done. Any other word is the code of the problem for its caller."""

    SEND = "send"
    REPLAY = "replay"


class Observation(Struct, frozen=True):
    time: datetime
    caller: str
    action: str | None  # None for reads past their caller's share of the log
    would: str
    rule: str | None
    count: int  # equal reads share a receipt
    repeats: str | None  # the effect that had its key
    effect: Effect | None  # None for a read, and for an attempt that a later one followed
    request: bytes | None  # as it is stored
    was_followed: bool

    @property
    def had_no_key(self) -> bool:
        effect = self.effect
        return effect is not None and not (effect.key or effect.erased or self.repeats)

    @property
    def may_have_happened(self) -> bool:
        return self.effect is not None and self.effect.state in _LANDED


_LANDED = (State.SUCCEEDED, State.IN_DOUBT, State.RUNNING)
