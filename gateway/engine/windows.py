"""Keys for `key = "arguments"`: equal calls are one effect, until a window after its outcome.

Fixed periods would split two calls that a second lies between. So effects with equal arguments
form a chain: each key names the effect before it, and calls that race work out the same one.
"""

from datetime import datetime, timedelta

from msgspec.structs import replace

from gateway.model.call import Call
from gateway.model.effect import Effect
from gateway.model.keys import Key
from gateway.model.states import State
from gateway.store import search
from gateway.store.database import Database

# In any other state the call may yet happen, or has not, and so it is still the same one.
_OVER = (State.SUCCEEDED, State.FAILED, State.CANCELLED)


async def keyed(database: Database, call: Call, window_seconds: float) -> Call:
    assert call.intent is not None
    scope, arguments = (call.identity.caller, call.tool), call.intent.fingerprint.hex()
    key = Key((arguments,), call.operation)
    chain = digest = key.digest(*scope)
    async with database.transaction() as tx:
        # The first turn finds the newest by its alias, unless a restore has lost that.
        while found := await search.find_effects(tx, search.Filter(), 1, [digest]):
            if not _has_passed(latest := found[0], tx.now, window_seconds):
                digest, key = latest.key_digest, Key((latest.key or key.text,))
                break
            key = Key((arguments, latest.id), call.operation)
            digest = key.digest(*scope)
    return replace(call, intent=replace(call.intent, key=key.text, key_digest=digest, alias=chain))


def _has_passed(effect: Effect, now: datetime, window_seconds: float) -> bool:
    ends_at = effect.updated_at + timedelta(seconds=window_seconds)
    return effect.state in _OVER and not effect.conflict and now >= ends_at
