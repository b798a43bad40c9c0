"""A caller's share of what can be stored without a grant. Retention gives it back."""

from gateway.config.settings import Config
from gateway.config.values import MIB
from gateway.model.effect import Effect
from gateway.model.problems import Code, Problem
from gateway.store import storage
from gateway.store.database import Transaction

# About what a write takes besides its content: a row, its receipt and their indexes.
_WRITE_BYTES = 1024
# For a caller that no tool is open to, so that its runs can have no step.
_UNGRANTED_BYTES = 4 * MIB


async def charge(
    tx: Transaction, config: Config, effect: Effect, size: int = 0, *, begun: bool = False
) -> None:
    """Raises the problem where there is no room. What has `begun` gets twice as much, to finish."""
    total = await storage.add(tx, effect, size + _WRITE_BYTES) / (2 if begun else 1)
    if total > config.limits.max_stored_bytes:
        raise _full(effect, config.limits.max_stored_bytes, "raise limits.max_stored_bytes")
    doubtful = total > _UNGRANTED_BYTES and config.policy.opa is None
    if doubtful and not await storage.may_call(tx, effect.caller):
        raise _full(effect, _UNGRANTED_BYTES, "give it a grant")


def _full(effect: Effect, limit: int, remedy: str) -> Problem:
    return Problem(
        Code.TOO_LARGE,
        f"The runs and cancelled keys of {effect.caller} take up its share of {limit} bytes, so "
        f"this was not stored. Ended runs make room as they expire. An operator can {remedy}.",
    )
