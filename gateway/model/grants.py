"""Callers, their grants, and which grants' limits bind a call whatever the policy says.

- Of the live grants that match an action, the narrowest decide.
- Grants of one pattern are alternatives. The limits of every pattern that decides must hold.
- An ended grant allows nothing. Its limits still bind, except where a live grant of the same or a
  narrower pattern matches, until a grant that covers its pattern is added after its end.
"""

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from gateway.model import patterns, reviews
from gateway.model.budgets import CALLS, Budget
from gateway.model.call import Role
from gateway.model.decisions import APPROVE_OVER, Decision, Rule, deny
from gateway.model.effect import Charge, Need


class Caller(Struct, frozen=True):
    name: str
    role: Role
    created_at: datetime
    revoked_at: datetime | None = None
    groups: tuple[str, ...] = ()


class Grant(Struct, frozen=True):
    id: str
    caller: str
    action: str  # a glob, in which * matches any run of characters
    max: dict[str, Decimal]
    created_at: datetime
    expires_at: datetime | None = None
    revoked_at: datetime | None = None
    approve_over: dict[str, Decimal] = {}
    budgets: tuple[Budget, ...] = ()
    lifted_at: datetime | None = None  # it has ended, and its limits bind nothing any more
    approvers: str | None = None  # the group that approves its calls; None for any approver
    approvals: int = 1  # by different people
    unreadable: tuple[str, ...] = ()  # not stored: the columns that hold stand-ins

    @property
    def pattern(self) -> str:
        return patterns.canonical(self.action)

    @property
    def is_limited(self) -> bool:
        limits = {"max", "approve_over", "budgets", "approvers", "approvals"}
        unknown = limits.intersection(self.unreadable)
        return bool(self.max or self.approve_over or self.budgets or self.needs or unknown)

    @property
    def needs(self) -> tuple[Need, ...]:
        """Empty where any one approver will do."""
        is_open = self.approvers is None and self.approvals == 1
        return () if is_open else (Need(self.approvers, self.approvals),)

    @property
    def ends_at(self) -> datetime | None:
        return min(filter(None, (self.expires_at, self.revoked_at)), default=None)

    @property
    def fields(self) -> set[str]:
        """The fields that a call must give as numbers."""
        return {*self.max, *self.approve_over, *[each.field for each in self.budgets]} - {CALLS}

    def covers(self, action: str) -> bool:
        """Also true of a glob whose every action this one matches."""
        return patterns.contains(self.pattern, action)

    def live(self, now: datetime) -> bool:
        unexpired = self.expires_at is None or self.expires_at > now
        return unexpired and self.revoked_at is None and self.lifted_at is None

    def meter(self, budget: Budget, now: datetime, user_id: str | None = None) -> str:
        """The name under which this period's use is counted. Grants of one pattern share it."""
        start, _ = budget.window.around(now)
        whose = f"{self.caller}:{self.pattern}"
        if budget.by_user:
            whose += f":{user_id or 'no_user'}"
        return f"{whose} {budget.field}/{budget.window} {start:%Y-%m-%dT%H:%M}"

    def is_paid(self, charges: Iterable[Charge]) -> bool:
        """Whether an effect with these charges needs no more room in this grant's budgets."""
        return not self.budgets or any(charge.grant_id == self.id for charge in charges)


Alternatives = list[Grant]  # of one pattern, oldest first
Numbers = Mapping[str, int | Decimal]  # the fields that a call gives once, as a number


def by_caller(grants: Iterable[Grant]) -> list[list[Grant]]:
    found: dict[str, list[Grant]] = {}
    for grant in grants:
        found.setdefault(grant.caller, []).append(grant)
    return list(found.values())


def deciding_grants(
    action: str, live: Iterable[Grant], ended: Iterable[Grant]
) -> list[Alternatives]:
    """One grant of each list must cover a call. The live ones come first."""
    matching: dict[str, Alternatives] = {}
    for grant in live:
        if grant.covers(action):
            matching.setdefault(grant.pattern, []).append(grant)
    narrowest = [
        grants
        for pattern, grants in matching.items()
        if not any(other != pattern and patterns.contains(pattern, other) for other in matching)
    ]
    return narrowest + [
        [grant]
        for grant in _last_to_end(each for each in ended if each.covers(action))
        if not any(map(grant.covers, matching))
    ]


def is_withdrawn(action: str, live: Sequence[Grant], revoked: Mapping[str, datetime]) -> bool:
    """Whether a revocation has taken this action away, which holds while it is observed too.

    A grant for the whole tool may have been revoked only to be replaced by narrower ones.
    """
    if any(grant.covers(action) for grant in live):
        return False
    whole = f"{action.partition('.')[0]}.*"
    added = [grant.created_at for grant in live if patterns.overlap(grant.pattern, whole)]
    return any(
        patterns.contains(pattern, action)
        and not (patterns.contains(pattern, whole) and any(each >= revoked_at for each in added))
        for pattern, revoked_at in revoked.items()
    )


def still_binding(grants: Sequence[Grant], now: datetime) -> list[Grant]:
    """Of one caller's grants, the ended ones whose limits can bind a call."""
    live = {grant.pattern for grant in grants if grant.live(now)}
    return _last_to_end(
        grant for grant in grants if grant.lifted_at is None and grant.pattern not in live
    )


def lifted(grants: Sequence[Grant], now: datetime, added: Grant | None = None) -> list[Grant]:
    """The ended grants that will never bind again. Record it at each change of a caller's grants,
    so that no decision reads them, and none has to tell by the clock what came first."""
    kept = {
        grant.id
        for grant in still_binding(grants, now)
        if added is None or not added.covers(grant.pattern)
    }
    return [
        grant
        for grant in grants
        if grant.lifted_at is None and not grant.live(now) and grant.id not in kept
    ]


def _last_to_end(ended: Iterable[Grant]) -> list[Grant]:
    in_order = sorted(ended, key=lambda grant: (grant.ends_at, grant.created_at, grant.id))
    last = {grant.pattern: grant for grant in in_order}
    return [grant for grant in last.values() if grant.is_limited]


def hold_to_grants(
    allowed: Decision,
    groups: Sequence[Alternatives],
    numbers: Numbers,
    no_room: Collection[str],
    now: datetime,
) -> Decision:
    """Hold what the policy allows to the grants. `no_room` names those that cannot pay for it."""
    chosen = []
    for grants in groups:
        covering = [grant for grant in grants if not _breaches(grant, numbers)]
        if not covering:
            told = [f"{_breaches(grant, numbers)}{if_ended(grant, now)}" for grant in grants]
            return Decision(False, rule="limit", reason=" ".join(told))
        paying = [grant for grant in covering if grant.id not in no_room]
        if not paying:
            reason = f"It has not been counted against the budget of grant {covering[0].id}."
            return deny(Rule.BUDGET, reason + if_ended(covering[0], now))
        # The policy's own choice, since it may have judged by it. Then one that asks nobody.
        if len(paying) > 1:
            paying.sort(key=lambda each: (each.id != allowed.grant, bool(_asks(each, numbers))))
        chosen.append(paying[0])
    live = [grant.id for grant in chosen if grant.live(now)]
    named = allowed.grant if allowed.grant in live else next(iter(live), None)
    others = tuple([grant.id for grant in chosen if grant.id != named])
    return _with_approval(replace(allowed, grant=named, limited_by=others), chosen, numbers, now)


def _with_approval(
    allowed: Decision, chosen: Sequence[Grant], numbers: Numbers, now: datetime
) -> Decision:
    asking = [grant for grant in chosen if grant.approve_over and _asks(grant, numbers)]
    if every := [need for grant in chosen for need in grant.needs]:
        allowed = replace(allowed, approvers=reviews.merged(every))
    if not (asking or allowed.approval_required):
        return allowed
    # The default policy asks on behalf of the grant that it names, and has given that one's reason.
    by_default = allowed.approval_required and allowed.rule == APPROVE_OVER and bool(asking)
    told = [each for each in asking if not (by_default and each.id == allowed.grant)]
    said = [_asks(grant, numbers) + if_ended(grant, now) for grant in told]
    own = allowed.reason if allowed.approval_required else None
    reason = " ".join(filter(None, (own, *said))) or None
    if allowed.approval_required and not by_default:
        return replace(allowed, needs=allowed.approvers, reason=reason)
    needs = reviews.merged(need for grant in asking for need in grant.needs)
    return replace(allowed, approval_required=True, rule=APPROVE_OVER, reason=reason, needs=needs)


def if_ended(grant: Grant, now: datetime) -> str:
    """What to add to a refusal that names this grant."""
    if grant.live(now):
        return ""
    return (
        " That grant has ended, but its limits hold until an operator adds a grant that covers "
        f"its actions. The new grant's limits replace them, so start from {renewal(grant)}."
    )


def renewal(grant: Grant) -> str:
    """The command that adds a grant with the same limits."""
    options = [
        *(("--max", f"{name}={limit:f}") for name, limit in grant.max.items()),
        *(("--approve-over", f"{name}={limit:f}") for name, limit in grant.approve_over.items()),
        *(("--budget", str(budget)) for budget in grant.budgets),
        *([("--approvers", grant.approvers)] if grant.approvers else []),
        *([("--approvals", str(grant.approvals))] if grant.approvals != 1 else []),
    ]
    command = f"effect-gateway grants add {grant.caller} '{grant.action}'"
    return f"`{' '.join((command, *map(shlex.join, options)))}`"


def _breaches(grant: Grant, numbers: Numbers) -> str:
    told = []
    for name in sorted(grant.fields):
        value, limit = numbers.get(name), grant.max.get(name)
        if value is not None and value >= 0 and (limit is None or value <= limit):
            continue
        rule = f"needs {name} as a number from 0"
        if limit is not None:
            rule = f"allows {name} from 0 to {limit:f}"
        given = "in this call it is missing, given twice or not a number"
        if value is not None:
            given = f"this call has {value}"
        told.append(f"Grant {grant.id} {rule}, and {given}.")
    return " ".join(told)


def _asks(grant: Grant, numbers: Numbers) -> str:
    """Why a call that the grant covers needs approval."""
    return " ".join(
        f"Grant {grant.id} needs approval for {name} over {limit:f}, and this call has "
        f"{numbers[name]}."
        for name, limit in grant.approve_over.items()
        if numbers[name] > limit
    )
