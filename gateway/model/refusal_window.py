"""A caller's share of the log. Its refusals are receipts up to a point, and are then counted."""

import hashlib
import re
from datetime import datetime, timedelta

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.model.receipts import FORMAT_VERSION, Receipt

# Different refusals that get a receipt of their own in one window.
SHARE = 10
FIRST_SECONDS = 5
# While refusals go on being counted, each window is twice as long as the last, up to this.
_LONGEST_SECONDS = 600
# What refusals past the share are still told apart by.
_KIND = ("action", "rule", "credential_id", "policy_digest", "would", "observed")
_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Window(Struct):
    seconds: int = FIRST_SECONDS
    written: set[str] = set()
    counted: dict[str, Receipt] = {}  # each with its `count` so far

    @property
    def is_usable(self) -> bool:
        """False for values that only damage to its row could give it."""
        return FIRST_SECONDS <= self.seconds <= _LONGEST_SECONDS and all(
            type(each.facts.get("count")) is int
            and (each.revision, each.version) == (None, FORMAT_VERSION)
            and (each.effect_id is None or _ID.fullmatch(each.effect_id))
            for each in self.counted.values()
        )

    def admits(self, receipt: Receipt) -> bool:
        """Whether to write this refusal now. If not, it has been counted."""
        facts = {name: fact for name, fact in receipt.facts.items() if name != "trace_id"}
        equal = replace(receipt, facts=facts)
        if _digest(equal) not in self.written:
            if len(self.written) < SHARE:
                self.written.add(_digest(equal))
                return True
            facts = {name: facts[name] for name in _KIND if name in facts}
            equal = replace(receipt, effect_id=None, facts=facts)
            # An MCP client makes up the names of actions.
            if _digest(equal) not in self.counted and len(self.counted) >= 2 * SHARE:
                equal = replace(equal, tool=None, facts={})
        sum_ = self.counted.setdefault(_digest(equal), equal)
        sum_.facts["count"] = sum_.facts.get("count", 0) + 1
        return False

    def ends_at(self, began_at: datetime) -> datetime:
        return began_at + timedelta(seconds=self.seconds)

    def receipts(self, now: datetime) -> list[Receipt]:
        """To write at its end."""
        return [
            replace(each, time=now, facts=each.facts | {"first_at": each.time})
            for each in self.counted.values()
        ]

    def following(self) -> "Window | None":
        return Window(min(2 * self.seconds, _LONGEST_SECONDS)) if self.counted else None


def _digest(receipt: Receipt) -> str:
    told = (receipt.type, receipt.tool, receipt.effect_id, receipt.facts)
    return hashlib.sha256(msgspec.json.encode(told, order="sorted")).hexdigest()[:32]
