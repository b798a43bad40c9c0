"""What the two policy engines have in common."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, Protocol

import msgspec

from gateway.model.decisions import Decision, Rule, deny


class Deferred(Enum):
    """Not decided yet, so that the rest of the batch need not wait."""

    AGAIN = auto()  # its turn did not come
    SLOW = auto()  # it needs more time than a batch may take


class PolicyEngine(Protocol):
    digest: str  # names the policy in receipts
    reads_request: bool

    async def decide(self, documents: Sequence[bytes]) -> Sequence[Decision | Deferred]:
        """Decide a batch, in moments."""

    async def decide_patiently(self, document: bytes) -> Decision:
        """Decide one call within the policy's timeout, without holding up the event loop."""

    async def close(self) -> None: ...


UNDEFINED = deny(Rule.UNDEFINED, "The policy makes no decision on this call, so it is refused.")


def decision_from(value: Any) -> Decision:
    """Read the value of `data.effects.decision`. Whatever is malformed denies."""
    if isinstance(value, bool):
        return Decision(value)
    try:
        return msgspec.convert(value, Decision)
    except msgspec.ValidationError as error:
        return deny(Rule.POLICY_ERROR, f"The policy's decision is malformed: {error}.")
