"""Authorizing a read again while its answer streams, since a stream may never end."""

import time
from collections.abc import AsyncIterator

from gateway.engine.admission.queue import AdmissionRequest
from gateway.engine.admit import Admitter
from gateway.engine.capacity import Slot
from gateway.model.call import Call

# For this long a stream passes on what it hears under its last decision.
RECHECK_SECONDS = 2


async def require(admitter: Admitter, call: Call, slot: Slot) -> None:
    """Raises the problem where this read would now be refused. Nothing is sent."""
    assert call.intent is None
    call.identity.check_expiry()
    await slot.parse(call.parsed)
    try:
        await admitter.admit(AdmissionRequest(call, slot, waited=True))
    finally:
        slot.release_parsed()


async def while_allowed(
    chunks: AsyncIterator[bytes], admitter: Admitter, call: Call, slot: Slot, allowed_at: float
) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        if (now := time.monotonic()) - allowed_at >= RECHECK_SECONDS:
            await require(admitter, call, slot)
            allowed_at = now
        yield chunk
