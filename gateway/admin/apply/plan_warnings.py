"""The warnings that `grants add` and `grants revoke` would give for a plan's steps."""

from collections import Counter
from collections.abc import Iterable, Iterator

from gateway.admin import grant_warnings
from gateway.admin.apply.plan import Plan, Regrouping
from gateway.admin.authority_edit import revoking
from gateway.config.settings import Config
from gateway.model import patterns
from gateway.model.call import Role
from gateway.model.grant_text import GrantTerms
from gateway.model.grants import Caller, Grant


def warnings(config: Config, plan: Plan) -> list[str]:
    now = plan.state.now
    added: dict[str, list[Grant]] = {}
    for step in plan.steps:
        if isinstance(step.what, GrantTerms):
            grant = step.what.grant(f"the grant on line {step.line}", step.caller, now)
            added.setdefault(step.caller, []).append(grant)
    revoked = {step.what.id for step in plan.steps if isinstance(step.what, Grant)}
    callers, told = _callers_after(plan), []
    alone: dict[object, list[str]] = {}  # many callers have the same grant, and tools are many
    for name in callers:
        own, new = plan.state.grants.get(name, []), added.get(name, [])
        told += [f"{name}: {each}" for each in _of_changes(plan, own, new, revoked)]
        for grant in new:
            key = (
                grant.action,
                *grant.fields,
                not grant.approve_over,
                grant.approvers,
                grant.approvals,
            )
            if key not in alone:
                alone[key] = grant_warnings.by_itself(config, grant)
            told += [f"{name}: {each}" for each in alone[key]]
    live = [
        grant
        for name in callers
        for grant in (*plan.state.grants.get(name, ()), *added.get(name, ()))
        if grant.live(now) and grant.id not in revoked
    ]
    told += grant_warnings.too_few_approvers(live, callers.values())
    before, members = _members(plan.state.callers.values()), _members(callers.values())
    told += [
        f"Pending effects that need the group {group}: {count:,}. It would have too few members to "
        "approve them all, so decide them first."
        for group, (most, count) in plan.state.waited_for.items()
        if members[group] < min(most, before[group])
    ]
    told += [
        f"The grant on line {line} ({terms.action}) has expired, so it is left out. Do not count "
        "on its limits to hold."
        for line, terms in plan.expired
    ]
    operators = {name for name in plan.state.grants if _is_operator(plan.state.callers[name])}
    if operators and not any(map(_is_operator, callers.values())):
        told.append("No operator is left, so only the command can change callers and grants.")
    return list(dict.fromkeys(told))


def _is_operator(caller: Caller) -> bool:
    return caller.role is Role.OPERATOR


def _members(callers: Iterable[Caller]) -> Counter[str]:
    return Counter(group for each in callers if each.revoked_at is None for group in each.groups)


def _callers_after(plan: Plan) -> dict[str, Caller]:
    state = plan.state
    found = {
        name: Caller(name, entry.role, state.now, groups=entry.groups or ())
        for name, entry in plan.file.callers.items()
    } | {name: state.callers[name] for name in state.grants}
    for step in plan.steps:
        if isinstance(step.what, Caller):
            del found[step.caller]
        elif isinstance(step.what, Regrouping):
            role = step.what.caller.role
            found[step.caller] = Caller(step.caller, role, state.now, groups=step.what.groups)
    return found


def _of_changes(plan: Plan, own: list[Grant], new: list[Grant], ids: set[str]) -> Iterator[str]:
    """For one caller. `ids` are the grants that the plan revokes."""
    now = plan.state.now
    own = revoking(own, ids, now)
    revoked = [grant for grant in own if grant.id in ids]
    renewed = {grant.pattern for grant in new}
    # The plan shows both sides of an edit, so the grant that it replaces needs no warning.
    before = _ByPattern([each for each in own if each.id not in ids or each.pattern not in renewed])
    replaced = _ByPattern(revoked)
    for grant in new:
        others = [
            each
            for each in before.near(grant)
            if each.live(now) or each.pattern == grant.pattern or each.pattern not in renewed
        ]
        yield from grant_warnings.beside_others(grant, others)
        yield from grant_warnings.uncounted_budgets(grant, [*others, *replaced.near(grant)])
        yield from _counted_anew(grant, others, replaced.near(grant))
        before.add(grant)
    for grant in (each for each in revoked if each.pattern not in renewed):
        left = before.near(grant)
        if any(each.covers(grant.pattern) for each in new):
            left = [each for each in left if each.live(now)]  # its limits are lifted
        yield from grant_warnings.on_revoking(grant, left, plan.state.has_policy, now)


def _counted_anew(added: Grant, others: list[Grant], revoked: list[Grant]) -> Iterator[str]:
    if added.budgets and not any(e.pattern == added.pattern for e in others + revoked if e.budgets):
        for old in revoked:
            if old.budgets and patterns.overlap(old.pattern, added.pattern):
                yield (
                    f"The budgets of {added.id} ({added.action}) count from now: what was spent "
                    f"under {old.id} was counted for another pattern, {old.pattern}."
                )


class _ByPattern:
    """So that a caller's grants are not each compared with every other."""

    def __init__(self, found: list[Grant]) -> None:
        self._exact: dict[str, list[Grant]] = {}
        self._starred: list[Grant] = []
        for grant in found:
            self.add(grant)

    def add(self, grant: Grant) -> None:
        alike = self._starred if "*" in grant.action else self._exact.setdefault(grant.action, [])
        alike.append(grant)

    def near(self, grant: Grant) -> list[Grant]:
        """At least those that share an action with it."""
        actions = filter(grant.covers, self._exact) if "*" in grant.action else [grant.action]
        return [*self._starred, *(each for name in actions for each in self._exact.get(name, ()))]
