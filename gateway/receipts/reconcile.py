"""Comparing another runtime's record with what happened."""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import chain, islice
from typing import Annotated

from pydantic import BaseModel, Field

from gateway.config.settings import Config
from gateway.model import users
from gateway.model.effect import RUN_TOOL
from gateway.model.problems import Code, Problem, invalid, shown
from gateway.model.request import business_keys, keys
from gateway.model.request.keys import Key
from gateway.model.states import RESOLVED, Grounds, State
from gateway.receipts.altered_keys import AlteredKeys
from gateway.receipts.reconcile_input import Belief, Row
from gateway.receipts.reconcile_steps import StepRows
from gateway.store import authority
from gateway.store.keys import as_stored, of_any_user
from gateway.store.postgres.database import Database
from gateway.store.reconcile import (
    EffectSummary,
    Scope,
    callers_with_effects,
    summaries_by_key,
    summaries_of_caller,
    summaries_shared_with,
    tool_was_used,
)

# A row that names no caller is looked up under each. This many look-ups take under a minute.
_MAX_LOOKUPS = 3_000_000
_BATCH = 2000


class Verdict(StrEnum):
    AGREED = "agreed"
    HAPPENED_UNRECORDED = "happened_unrecorded"
    RECORDED_NEVER_HAPPENED = "recorded_never_happened"
    UNRESOLVED = "unresolved"


# Slots, since there may be a million of these.
@dataclass(slots=True)
class Judged:
    line: int
    verdict: Verdict
    caller: str | None
    tool: str
    key: str
    believed: Belief
    state: Annotated[State | None, Field(description="Null where the key was never seen.")]
    effect_id: str | None
    note: str | None


@dataclass(frozen=True, slots=True)
class Unmentioned:
    effect_id: str
    caller: str
    tool: str
    key: Annotated[str | None, Field(description="Null once erased.")]
    state: State


class Reconciliation(BaseModel):
    differences: int = Field(
        description="Rows that do not agree, and unmentioned effects that did or may yet happen."
    )
    counts: dict[str, int] = Field(description="Of each verdict, and of `unmentioned`.")
    rows: list[Judged]
    unmentioned: list[Unmentioned] = Field(description="The first ones. All are counted.")


async def reconcile(
    database: Database,
    config: Config,
    rows: Sequence[Row],
    scope: Scope,
    max_listed: int,
    *,
    confined: bool,
) -> Reconciliation:
    """With `confined`, nothing is shown of any caller but the scope's."""
    rows, scope, active = await _with_known_names(database, config, rows, scope, confined)

    def callers_of(row: Row) -> list[str]:
        own = row.caller or scope.caller
        return [own] if own else active

    if sum(len(callers_of(row)) for row in rows) > _MAX_LOOKUPS:
        raise Problem(
            Code.TOO_LARGE,
            f"The gateway has {len(active):,} callers. Name the record's, or add a caller column.",
        )
    found: list[list[EffectSummary]] = [[] for _ in rows]
    named = {row.caller or scope.caller for row in rows} or {scope.caller}
    callers = active if None in named else sorted(filter(None, named))
    stepped = {
        at: row._replace(caller=row.caller or scope.caller)
        for at, row in enumerate(rows)
        if row.step
    }
    steps, shared = StepRows(config, stepped, found), list[EffectSummary]()
    if stepped:
        shared = await _shared_with(database, config, callers)
        reached = _effects(database, callers, Scope(user=scope.user), shared)
        await steps.find(database, callers, scope.user, reached)
    keyed = (
        (at, key, caller, row.tool)
        for at, row in enumerate(rows)
        if row.step is None
        for named in _keys(config, row)
        for key in business_keys.given(named)
        for caller in callers_of(row)
    )
    wanted = chain(keyed, steps.rebuilt())
    while batch := list(islice(wanted, _BATCH)):
        async with database.transaction() as tx:
            tx.wait_for_standby_on_exit()  # a runtime corrects its own record by the verdict
            digests = []
            for at, key, caller, tool in batch:
                principal = users.principal(caller, scope.user)
                stored = await as_stored(tx, key, principal, tool)
                digests += [(at, digest) for digest in stored.digests(principal, tool)]
            if scope.user is None:
                others = await of_any_user(tx, [digest for _, digest in digests])
                digests += [(at, each) for at, own in digests for each in others.get(own, ())]
            named_by = await summaries_by_key(tx, list({digest for _, digest in digests}))
        for at, digest in digests:
            found[at] += named_by.get(digest, ())

    mentioned = {effect.id for each in found for effect in each}
    found = list(map(_current, found))
    pairs = list(zip(rows, found, strict=True))
    believed = {e.id for row, each in pairs if row.belief is Belief.HAPPENED for e in each}
    naming = Counter(each[0].id for row, each in pairs if len(each) > 1 and row.step is None)
    judged = [
        _compare_step(row, scope, each) if row.step else _compare_row(row, scope, each, naming)
        for row, each in pairs
    ]
    unseen = AlteredKeys[Judged]()
    for each, seen in zip(judged, found, strict=True):
        if not seen:
            unseen.add(each.caller, each.tool, each.key, each)
    counts, differences = Counter(dict.fromkeys([*map(str, Verdict), "unmentioned"], 0)), 0
    listed: list[Unmentioned] = []
    for effect in filter(_may_happen, shared):
        steps.notice(effect, mentioned=effect.id in mentioned, believed=True)
    async for effect in _effects(database, callers, scope):
        if stepped and _may_happen(effect) and not effect.is_run:
            steps.notice(effect, mentioned=effect.id in mentioned, believed=effect.id in believed)
        # A run's steps are its effects. The run itself is compared only where it is asked for.
        if effect.id in mentioned or (effect.is_run and RUN_TOOL not in scope.tools):
            continue
        counts["unmentioned"] += 1
        differences += _may_happen(effect)
        if len(listed) < max_listed:
            state = State(effect.state)
            listed.append(Unmentioned(effect.id, effect.caller, effect.tool, effect.key, state))
        # To say "never happened" of a key that a spreadsheet altered would invite a duplicate.
        for alike in unseen.take(effect):
            alike.verdict = Verdict.UNRESOLVED
            alike.note = f"No effect has exactly this key. Is it {effect.key} ({effect.state})?"
    for at in stepped:
        note = None if any(map(_may_happen, found[at])) else steps.doubt(at)
        if steps.is_in_several_runs(at):
            note = "Several runs of this workflow have such a step. Add the column run_id."
        if note is not None:
            judged[at].verdict, judged[at].note = Verdict.UNRESOLVED, note

    counts.update(str(each.verdict) for each in judged)
    differences += len(judged) - counts[Verdict.AGREED]
    return Reconciliation.model_construct(  # validating a million rows would only copy them
        differences=differences, counts=dict(counts), rows=judged, unmentioned=listed
    )


async def _with_known_names(
    database: Database, config: Config, rows: Sequence[Row], scope: Scope, confined: bool
) -> tuple[list[Row], Scope, list[str]]:
    """A name that matches nothing is refused: every one of its rows would be misjudged."""
    first_use = {row.tool: f"Line {row.line}: there" for row in reversed(rows) if row.tool}
    first_use |= dict.fromkeys(scope.tools, "There")
    tools = {"": ""}
    async with database.transaction() as tx:
        active = [scope.caller or ""] if confined else await callers_with_effects(tx)
        listed = [] if confined else [each.name for each in await authority.find_callers(tx)]
        for name, there in first_use.items():
            used = name.isprintable() and await tool_was_used(tx, name)
            tools[name] = name if used else _one_of(name, config.tools)
            if not tools[name]:
                raise invalid(
                    f"{there} is no tool {shown(name)}. Configured: {', '.join(config.tools)}."
                )
    if not confined and any(tool.shares_keys for tool in config.tools.values()):
        active = sorted({*active, *listed})  # one may have keys on others' effects alone
    known, callers = {*active, *listed}, dict[str | None, str | None]({None: None})
    for line, caller in ((0, scope.caller), *((row.line, row.caller) for row in rows)):
        if caller is not None and caller not in callers:
            callers[caller] = _one_of(caller, known)
            if not callers[caller]:
                why = "is not you" if confined else "is not a caller"
                raise invalid(f"{f'Line {line}: ' * bool(line)}{shown(caller)} {why}.")
    return (
        [row._replace(tool=tools[row.tool], caller=callers[row.caller]) for row in rows],
        replace(scope, caller=callers[scope.caller], tools=[tools[t] for t in scope.tools]),
        active,
    )


def _one_of(name: str, known: Collection[str]) -> str:
    """The known name, in whatever letter case it was written. Empty where there is not just one."""
    if name in known:
        return name
    alike = [each for each in known if each.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else ""


def _keys(config: Config, row: Row) -> Iterator[Key]:
    """Each key that the row can mean."""
    operations = config.tools[row.tool].operations if row.tool in config.tools else {}
    name = _one_of(row.operation or "", operations)
    is_keyed = bool(name and operations[name].key_fields)
    listed = keys.from_text(row.key[0]) if len(row.key) == 1 else None
    try:
        if listed:
            yield listed
            with suppress(Problem):
                yield keys.plain(row.key[0])
        elif is_keyed:
            yield operations[name].key_from(name, row.key)
        elif len(row.key) > 1:
            raise invalid(
                "A business key is its operation's name and a value for each of its fields, as "
                'in create_callback:["c-1","claim-9"].'
            )
        else:
            yield keys.given(row.key[0])
    except Problem as problem:
        raise invalid(f"Line {row.line}: {problem.detail}") from None


def _current(found: list[EffectSummary]) -> list[EffectSummary]:
    """Newest first, without those that did not happen and gave their business key to another."""
    if len(found) < 2:
        return found
    followed = {each.follows for each in found}
    kept = {each for each in found if each.id not in followed or _may_happen(each)}
    return sorted(kept, reverse=True)


def _compare_step(row: Row, scope: Scope, found: Sequence[EffectSummary]) -> Judged:
    """A step may make several calls. It is judged by the one that says most against "not done"."""
    assert row.step is not None
    done = [each for each in found if each.state == State.SUCCEEDED and not each.conflict]
    unsettled = [each for each in found if _may_happen(each) and each not in done]
    is_ambiguous = not (row.caller or scope.caller) and len({each.caller for each in found}) > 1
    is_ambiguous |= len({each.user_id for each in found}) > 1
    picked = [each._replace(follows=None) for each in unsettled or done or found][:1]
    if is_ambiguous:
        picked = [each._replace(follows=None) for each in found]
    tool = picked[0].tool if picked else row.tool
    judged = _compare_row(row._replace(key=(row.step.text,), tool=tool), scope, picked, Counter())
    if len(found) > 1 and judged.note is None:
        judged.note = f"Of its {len(found):,} effects, {len(done):,} happened."
        if row.belief is Belief.HAPPENED and 0 < len(done) < len(found):
            judged.verdict = Verdict.UNRESOLVED
    return judged


def _compare_row(
    row: Row, scope: Scope, found: Sequence[EffectSummary], naming: Counter[str]
) -> Judged:
    """`naming` counts the rows that name several effects, by the newest of them."""
    is_repeated = len(found) > 1 and all(each.follows for each in found[:-1])
    # A key that was repeated on purpose agrees with as many rows as it has successes.
    all_done = all(each.state == State.SUCCEEDED and not each.conflict for each in found)
    if is_repeated and all_done and naming[found[0].id] == len(found):
        found = found[:1]
    effect, note = found[0] if len(found) == 1 else None, None
    happened = effect is not None and effect.state == State.SUCCEEDED
    verdict = Verdict.UNRESOLVED
    if len(found) > 1 and is_repeated:
        note = f"This key has had {len(found):,} effects. Name each by its Idempotency-Key."
    elif len(callers := sorted({each.caller for each in found})) > 1 and not (
        row.caller or scope.caller
    ):
        note = f"Several callers used this key ({', '.join(callers)}). Name one."
    elif len({each.user_id for each in found}) > 1:
        note = "Several users used this key. Reconcile one user's record at a time."
    elif len(found) > 1:
        note = f"This key was sent for {len(found):,} effects. Name each by its business key."
    elif effect and effect.conflict:
        note = "A late success contradicted the gateway's own record. An operator must look."
    elif effect and effect.state not in RESOLVED:
        note = "It may have happened." if effect.state == State.IN_DOUBT else "It is not finished."
    elif effect and effect.restarts:
        note = "It has not happened yet, and the gateway is about to try it again."
    elif row.belief is Belief.HAPPENED:
        verdict = Verdict.AGREED if happened else Verdict.RECORDED_NEVER_HAPPENED
    elif happened:
        verdict = Verdict.HAPPENED_UNRECORDED
    elif row.belief is Belief.DID_NOT_HAPPEN:
        verdict = Verdict.AGREED
    else:
        note = "It has not happened, and the record does not say so yet."
    if effect and effect.grounds == Grounds.CORRECTED and note is None:
        note = (
            f"An operator corrected the record: it {'happened' if happened else 'did not happen'}."
        )
    return Judged(
        line=row.line,
        verdict=verdict,
        caller=row.caller or scope.caller or (effect.caller if effect else None),
        tool=row.tool,
        key=row.key[0] if len(row.key) == 1 else Key(row.key, row.operation).text,
        believed=row.belief,
        state=State(effect.state) if effect else None,
        effect_id=effect.id if effect else None,
        note=note,
    )


async def _shared_with(
    database: Database, config: Config, callers: list[str]
) -> list[EffectSummary]:
    found: list[EffectSummary] = []
    for caller in callers if any(tool.shares_keys for tool in config.tools.values()) else ():
        async with database.transaction() as tx:
            found += await summaries_shared_with(tx, caller)
    return found


async def _effects(
    database: Database, callers: list[str], scope: Scope, others: Sequence[EffectSummary] = ()
) -> AsyncIterator[EffectSummary]:
    for other in others:
        yield other
    for caller in callers:
        after = None
        while True:
            async with database.transaction() as tx:
                tx.wait_for_standby_on_exit()
                batch = await summaries_of_caller(tx, caller, scope, after, _BATCH)
            for effect in batch:
                yield effect
            if len(batch) < _BATCH:
                break
            after = batch[-1].id


def _may_happen(effect: EffectSummary) -> bool:
    """Whether it did, may have, or may yet."""
    undone = effect.state in RESOLVED and effect.state != State.SUCCEEDED
    return not undone or effect.conflict or effect.restarts
