"""Finding the effects of rows that name a runtime's step, and not a key.

Most are found by the start of their key's text. A key that has expired, or was sent beside a
business key, is stored only as a digest. Those are rebuilt with the tails that other calls had.
"""

from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from urllib.parse import unquote

from gateway.config.mcp import McpTool
from gateway.config.settings import Config
from gateway.model import steps, users
from gateway.model.request import keys
from gateway.model.request.keys import Key
from gateway.receipts import step_keys
from gateway.receipts.reconcile_input import Belief, Row
from gateway.receipts.step_keys import Runtime, Tail
from gateway.store import reconcile as store
from gateway.store.keys import of_any_user
from gateway.store.postgres.database import Database
from gateway.store.reconcile import EffectSummary

_MAX_REBUILT = 200_000  # keys; a few seconds' work
_MAX_REQUESTS = 2000  # stored requests that are read for their paths, newest first
_BATCH = 2000

_Workflow = tuple[Runtime, str]


class StepRows:
    """`rows` are by their place in the record, and `found` has each place's effects."""

    def __init__(
        self, config: Config, rows: Mapping[int, Row], found: Sequence[list[EffectSummary]]
    ) -> None:
        self._config, self._rows, self._found = config, rows, found
        self._steps = {at: row.step for at, row in rows.items() if row.step}
        self._named: dict[tuple[Runtime, str, str], list[int]] = defaultdict(list)
        for at, step in self._steps.items():
            self._named[step.runtime, step.workflow, step.id].append(at)
        self._runs: dict[int, set[str]] = defaultdict(set)
        self._recorded: set[int] = set()  # steps of runs whose record the gateway still has
        self._tails = Counter[tuple[str, str, Tail]]()  # each with its caller and its tool
        self._hiding: set[tuple[str, str]] = set()  # callers and tools with keys that lack text
        # Effects that a step might have caused, by their caller and tool.
        self._strays: dict[tuple[str, str], EffectSummary] = {}
        self._unbelieved: dict[_Workflow, list[EffectSummary]] = defaultdict(list)

    async def find(
        self,
        database: Database,
        callers: Sequence[str],
        user: str | None,
        effects: AsyncIterator[EffectSummary],
    ) -> None:
        """`effects` are all that these callers' keys have reached."""
        hidden: deque[EffectSummary] = deque(maxlen=_MAX_REQUESTS)
        async for effect in effects:
            origin = step_keys.origin(effect.key or "")
            if origin is not None:
                self._match(effect, origin)
            if origin is not None and origin.tail is not None:
                if len(self._tails) < _MAX_REBUILT:
                    self._tails[effect.caller, effect.tool, origin.tail] += 1
            elif not effect.is_run and _hides_keys(effect.key):
                self._hiding.add((effect.caller, effect.tool))
                hidden.extend([effect] if effect.key else [])
        async with database.transaction() as tx:
            requests = await store.requests_of(tx, [each.id for each in hidden])
        for effect in hidden:
            if request := requests.get(effect.id):
                tails = {(request.method, path) for path in (request.path, unquote(request.path))}
                if isinstance(self._config.tools.get(effect.tool), McpTool):
                    tails = {("tools/call", unquote(request.path[1:]))}
                self._tails.update((effect.caller, effect.tool, tail) for tail in tails)
        await self._find_in_runs(database, callers, user)

    def rebuilt(self) -> Iterator[tuple[int, Key, str, str]]:
        """Keys that the steps may have had, each with its row, its caller and its tool."""
        tails = [each for each, _ in self._tails.most_common() if each[:2] in self._hiding]
        del tails[_MAX_REBUILT // max(1, len(self._steps)) + 1 :]
        for at, step in self._steps.items():
            tried = tails
            if step.runtime is Runtime.RUN:
                tried = [] if at in self._recorded else [(*each, ()) for each in self._hiding]
            for caller, tool, tail in tried:
                if self._covers(at, caller, tool):
                    yield at, Key((step.key(tail),)), caller, tool

    def notice(self, effect: EffectSummary, *, mentioned: bool, believed: bool) -> None:
        """Give it each effect in the record's scope that did, may have or may yet happen."""
        origin = step_keys.origin(effect.key or "")
        if not mentioned and (origin is None or origin.tail is None):
            self._strays[effect.caller, effect.tool] = effect
        elif origin is not None and origin.workflow and not believed:
            self._unbelieved[origin.runtime, origin.workflow].append(effect)

    def doubt(self, at: int) -> str | None:
        """Why nothing can be said of a step for which no success was found."""
        if at in self._recorded:
            return None
        for effect in self._strays.values():
            if self._covers(at, effect.caller, effect.tool):
                return f"The key of effect {effect.id} names no step, so it may be this one's."
        if self._rows[at].belief is Belief.HAPPENED:
            # As after a retry or a fork, which the runtime numbers anew.
            for effect in self._unbelieved.get(self._steps[at][:2], ()):
                if self._covers(at, effect.caller, effect.tool):
                    return f"Its workflow has effect {effect.id} under another step's id."
        return None

    def is_in_several_runs(self, at: int) -> bool:
        return len(self._runs.get(at, ())) > 1

    def _match(self, effect: EffectSummary, origin: step_keys.Origin) -> None:
        for step_id in origin.ids:
            for at in self._named.get((origin.runtime, origin.workflow, step_id), ()):
                is_its_run = self._steps[at].run in ("", origin.run)
                if is_its_run and self._covers(at, effect.caller, effect.tool):
                    self._found[at].append(effect)
                    self._runs[at].add(origin.run)

    async def _find_in_runs(
        self, database: Database, callers: Sequence[str], user: str | None
    ) -> None:
        """A run's record has each step's effect, whatever its key."""
        wanted = [
            (at, steps.run_digest(users.principal(caller, user), step.workflow), step.id)
            for at, step in self._steps.items()
            for caller in callers
            if step.runtime is Runtime.RUN and self._rows[at].caller in (None, caller)
        ]
        for start in range(0, len(wanted), _BATCH):
            async with database.transaction() as tx:
                some = wanted[start : start + _BATCH]
                if user is None:
                    others = await of_any_user(tx, [run for _, run, _ in some])
                    some += [(at, e, step) for at, run, step in some for e in others.get(run, ())]
                recorded = await store.steps_of_runs(tx, some)
            for at, effect in recorded:
                self._recorded.add(at)
                if effect and self._rows[at].tool in ("", effect.tool):
                    self._found[at].append(effect)

    def _covers(self, at: int, caller: str, tool: str) -> bool:
        row = self._rows[at]
        return row.caller in (None, caller) and row.tool in ("", tool)


def _hides_keys(key: str | None) -> bool:
    """Whether a step's key may have reached the effect, though this text does not show it."""
    return key is None or "#" in key or keys.from_text(key) is not None
