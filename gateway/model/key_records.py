"""What is stored under some keys.

An effect is stored under one key, its own. Any other key that reaches it is added to it. A header's
key then stays with that effect. A business key can pass on to a later one, which is its next turn.
"""

from collections.abc import Iterable

from msgspec import Struct

from gateway.model.effect import Effect
from gateway.model.request.business_keys import BusinessKey

# A call that would add one more is refused: a key that went unrecorded could be used again.
MAX_ADDED_KEYS = 1000


class AddedKey(Struct, frozen=True):
    digest: bytes
    turn: int
    effect_key: bytes  # the digest of the effect's own key
    caller: str | None  # its principal; None where callers share it


class Tally(Struct):
    """Of the keys that were added to one effect."""

    count: int = 0
    is_shared: bool = False
    digests: set[bytes] = set()  # only those that were asked about


class KeyRecords(Struct, frozen=True):
    effects: dict[bytes, Effect] = {}  # by their own keys
    latest: dict[bytes, AddedKey] = {}
    tallies: dict[bytes, Tally] = {}
    unshared_by: dict[str, list[str]] = {}  # by action: who may have used its key as their own

    def include(self, more: "KeyRecords") -> None:
        """Add a later read. What was read before stands, since decisions may rest on it."""
        for own, effect in more.effects.items():
            self.effects.setdefault(own, effect)
            self.tallies.setdefault(own, more.tally(effect)).digests |= more.tally(effect).digests
        for digest, key in more.latest.items():
            self.latest.setdefault(digest, key)

    def holder(self, digest: bytes) -> Effect | None:
        """The latest effect to have this key."""
        added = self.latest.get(digest)
        return self.effects.get(added.effect_key if added else digest)

    def holders(self, digests: Iterable[bytes]) -> list[Effect]:
        return list({each.id: each for each in filter(None, map(self.holder, digests))}.values())

    def tally(self, effect: Effect) -> Tally:
        return self.tallies.setdefault(effect.key_digest, Tally())

    def has_any(self, effect: Effect, digests: Iterable[bytes]) -> bool:
        """Whether one of these keys is the effect's, or has been."""
        return not {effect.key_digest, *self.tally(effect).digests}.isdisjoint(digests)

    def own_key_after(self, business: BusinessKey, tool: str) -> bytes:
        """The own key of the next effect under a business key."""
        digest = next(iter(business.digests))
        if (last := self.holder(digest)) is None:
            return digest
        # Release 0.1.0 named the effect before, and may have stored the next one under that.
        turn = f"turn {self.next_turn(digest)}" if last.keyed_digest else last.id
        return business.digest_with(turn, tool)

    def next_turn(self, digest: bytes) -> int:
        added = self.latest.get(digest)
        return added.turn + 1 if added else int(digest in self.effects)
