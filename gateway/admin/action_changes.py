"""What an edit of a tool's operations does to the grants on its actions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from urllib.parse import unquote

from gateway.config.http import HttpTool
from gateway.config.mcp import McpTool
from gateway.config.settings import Config
from gateway.config.tools import BaseTool, SqlTool
from gateway.model.grants import Alternatives, Grant, by_caller, deciding_grants, still_binding
from gateway.model.messages import Request
from gateway.model.naming import Move, Named, Naming, moves
from gateway.store import authority, policies
from gateway.store.postgres.database import Transaction

_MOST_TOLD = 20


@dataclass(frozen=True, slots=True)
class ActionChange:
    """Some calls of one action become another's."""

    old: str
    new: str | None  # None where they are refused
    becomes_read: bool = False
    joins_another: bool = False  # `new` was an action before, so its grants were not meant for them


@dataclass(slots=True)
class Consequences:
    widened: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)


def naming_of(tool: BaseTool) -> Naming:
    by_path = not (isinstance(tool, McpTool) or tool.profile.form)
    operations = []
    for name, each in tool.operations.items():
        match = name if tool.profile.form else each.match or unquote(name)
        deny_get = by_path and getattr(each, "deny_get", False)
        operations.append(Named(name, match, each.when, not each.is_effect, deny_get))
    is_open = tool.unmatched == "allow" or (isinstance(tool, McpTool) and tool.trust_read_only_hint)
    is_remote = not isinstance(tool, SqlTool)
    return Naming(tuple(operations), is_open and is_remote, by_path, is_remote)


def compare(
    names: tuple[str, str], old: Naming, dropped: Sequence[Named], tool: BaseTool | None
) -> tuple[list[ActionChange], list[Named]]:
    """The changes from a tool's old name and operations, and the next `dropped`.

    Those are operations whose calls have come to be refused. A later edit may let them in again
    under another action, so a rename in two steps is noticed too.
    """
    new = naming_of(tool) if tool else Naming(allows_reads=False, by_path=old.by_path)

    if old == new and names[0] == names[1]:
        return [], list(dropped)

    def is_read(method: str, path: str) -> bool:
        calls = isinstance(tool, HttpTool) and tool.calls_like(Request(method, path, "", (), b""))
        return bool(calls and calls.effect is False)

    def moved(before: Naming, after: Naming) -> list[Move]:
        return moves(before, after, is_read, names[0] != names[1])

    found = moved(old, new)
    refused = [each.old for each in found if each.new is None and each.old.match]
    for each in dropped:
        alone = Naming((each,), by_path=old.by_path, allows_reads=False)
        earlier = moves(alone, old, is_read) if names[0] == names[1] else []
        own = [move for move in moved(alone, new) if move.old == each]
        found += [move for move in own if move.new and move not in earlier]
        refused += [move.old for move in own if move.new is None]
    changes = (
        ActionChange(
            f"{names[0]}.{each.old.name}",
            f"{names[1]}.{each.new.name}" if each.new else None,
            bool(each.new and each.new.is_read and not each.old.is_read),
            bool(each.new and (each.new.name in old.by_name or not each.new.match)),
        )
        for each in found
    )
    return list(dict.fromkeys(changes)), list(dict.fromkeys(refused))


async def consequences(
    tx: Transaction, config: Config, changes: Sequence[ActionChange]
) -> Consequences:
    found = Consequences()
    if not changes:
        return found
    has_policy = bool(config.policy.opa or await policies.active(tx))
    for grants in by_caller(await authority.grants_in_any_schema(tx)):
        live, ended = [each for each in grants if each.live(tx.now)], still_binding(grants, tx.now)
        lost: dict[str, list[str]] = {}
        for change in changes:
            before = deciding_grants(change.old, live, ended)
            after = deciding_grants(change.new, live, ended) if change.new else []
            had, has = _allowing(before, tx.now), _allowing(after, tx.now)
            if had and not has:
                now = f"are now {change.new}" if change.new else "now match no operation"
                lost.setdefault(_named(had), []).append(f"calls of {change.old} that {now}")
            if change.new and (has or has_policy):
                found.widened += _lifted(change, before, after)
            if has and not had and change.joins_another:
                found.widened.append(
                    f"{_named(has)} would allow calls of {change.old}, as {change.new}"
                )
        found.lost += [f"{named} loses {listed(calls)}" for named, calls in lost.items()]
    return found


def listed(changes: list[str]) -> str:
    more = len(changes) - _MOST_TOLD
    return "; ".join(changes[:_MOST_TOLD]) + f"; and {more:,} more" * (more > 0)


def _lifted(
    change: ActionChange, before: list[Alternatives], after: list[Alternatives]
) -> Iterator[str]:
    """One grant of each list must cover a call, so one list that is as strict keeps a limit."""
    for old in before:
        is_kept = not all(each.is_limited for each in old) or any(
            all(any(_keeps(one, each, change.becomes_read) for each in old) for one in new)
            for new in after
        )
        if not is_kept:
            what = "reads" if change.old == change.new else change.new
            yield f"calls of {change.old} would be {what}, past the limits of {_named(old)}"


def _keeps(new: Grant, old: Grant, becomes_read: bool) -> bool:
    # Spending is counted by pattern, and no budget counts a read.
    if old.budgets and (becomes_read or new.pattern != old.pattern):
        return False
    if new.id == old.id:
        return True
    has_approvers = old.approvers in (None, new.approvers) and new.approvals >= old.approvals
    return (
        not old.unreadable
        and {*old.budgets} <= {*new.budgets}
        and _is_within(new.max, old.max)
        and _is_within(new.max | new.approve_over, old.approve_over)
        and has_approvers
    )


def _is_within(own: dict[str, Decimal], limits: dict[str, Decimal]) -> bool:
    return all(name in own and own[name] <= limit for name, limit in limits.items())


def _allowing(deciding: list[Alternatives], now: datetime) -> list[Grant]:
    return [grant for grants in deciding for grant in grants if grant.live(now)]


def _named(grants: Sequence[Grant]) -> str:
    return f"{grants[0].caller}'s grant " + " and ".join(f"{g.id} ({g.action})" for g in grants)
