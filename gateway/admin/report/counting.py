"""Counting observed calls, and finding the duplicates among them. No I/O."""

from collections import OrderedDict
from datetime import datetime, timedelta

from gateway.admin.report.views import Calls, Duplicates
from gateway.model.observations import Observation, Would
from gateway.model.states import State

# Equal requests that are further apart are more often meant, as a daily job's are.
_REPEAT_PERIOD = timedelta(hours=1)


class Counts:
    """Give it the observations in order."""

    def __init__(self) -> None:
        self.calls: dict[tuple[str, str, str, str], Calls] = {}
        self.duplicates: dict[tuple[str, str, bool], Duplicates] = {}
        self._recent: OrderedDict[tuple[str, str, bytes], tuple[datetime, str]] = OrderedDict()

    def add(self, seen: Observation) -> bool:
        """Whether it is a duplicate that no key showed."""
        row = self.calls.setdefault(
            (seen.caller, seen.action or "", seen.would, seen.rule or ""),
            Calls(caller=seen.caller, action=seen.action, would=seen.would, rule=seen.rule),
        )
        row.calls += seen.count
        row.without_key += seen.had_no_key
        if (effect := seen.effect) is None:
            return False
        row.in_doubt += effect.state is State.IN_DOUBT
        row.effect_id = effect.id
        if not seen.may_have_happened:
            return False
        equal = self._last_equal(seen)
        same_key = seen.repeats is not None and (seen.would == Would.REPLAY or equal is not None)
        if (first := seen.repeats if same_key else equal) is None:
            return False
        place = (seen.caller, seen.action or "", same_key)
        count = self.duplicates[place].calls if place in self.duplicates else 0
        self.duplicates[place] = Duplicates(
            caller=seen.caller,
            action=seen.action,
            same_key=same_key,
            calls=count + 1,
            effect_id=effect.id,
            repeats=first,
        )
        return not same_key

    def _last_equal(self, seen: Observation) -> str | None:
        effect, recent = seen.effect, self._recent
        while recent and next(iter(recent.values()))[0] < seen.time - _REPEAT_PERIOD:
            recent.popitem(last=False)
        if effect is None or effect.fingerprint is None:
            return None
        headers = str(sorted((effect.header_digests or {}).items())).encode()
        request = (effect.principal, effect.tool, effect.fingerprint + headers)
        _, last = recent.pop(request, (None, None))
        recent[request] = seen.time, effect.id
        return last
