"""Keys such as `7, 7`, which release 0.1.0 took for `7` sent twice, and stored as `7`."""

from gateway.model.keys import Key
from gateway.store import effects
from gateway.store.database import Transaction


async def as_stored(tx: Transaction, key: Key, caller: str, tool: str) -> Key:
    """The shorter key, if that release may have spent this one under it. Otherwise this one."""
    if (shorter := key.unrepeated) is None:
        return key
    own, other = key.digest(caller, tool), shorter.digest(caller, tool)
    found = await effects.by_key(tx, [own, other])
    if own in found or other not in found:
        return key
    # That release bound no headers. A retry that starts the effect anew leaves its key as alias.
    is_old = found[other].header_digests is None or found[other].alias == own
    return shorter if is_old else key
