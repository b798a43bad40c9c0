"""The callers and grants that the database holds, and the file that says the same."""

from dataclasses import dataclass
from datetime import datetime

from gateway.admin import grant_warnings
from gateway.admin.apply.file import CallerEntry, as_toml
from gateway.admin.subject_links import Subject
from gateway.authority.access import AUDITORS, Access
from gateway.config.settings import Config
from gateway.model import grants
from gateway.model.call import Identity
from gateway.model.grant_text import GrantTerms
from gateway.model.grants import Caller, Grant
from gateway.model.problems import Code, Problem
from gateway.store import approvers, authority, subject_links
from gateway.store.postgres.database import Transaction
from gateway.store.subject_links import SubjectLink


@dataclass(frozen=True, slots=True)
class State:
    version: int  # of authority
    now: datetime
    callers: dict[str, Caller]  # the revoked ones too
    links: list[SubjectLink]
    grants: dict[str, list[Grant]]  # the unlifted ones, for each live caller
    has_policy: bool
    waited_for: dict[str, tuple[int, int]]  # see `approvers.waited_for`


async def read(config: Config, tx: Transaction) -> State:
    version = await authority.version(tx)
    callers = {caller.name: caller for caller in await authority.find_callers(tx)}
    own: dict[str, list[Grant]] = {name: [] for name, c in callers.items() if c.revoked_at is None}
    for grant in await authority.unlifted_grants(tx, own):
        own[grant.caller].append(grant)
    links = await subject_links.live(tx)
    has_policy = await grant_warnings.has_policy(config, tx)
    return State(version, tx.now, callers, links, own, has_policy, await approvers.waited_for(tx))


async def export(access: Access, identity: Identity | None) -> str:
    """A file whose plan is empty."""
    async with access.reading(identity, AUDITORS) as (tx, _):
        state = await read(access.config, tx)
    notes = [
        f"# The limits of {grant.id} still bind {name}. It has ended, so this file lacks it.\n"
        for name, own in state.grants.items()
        for grant in grants.still_binding(own, state.now)
    ]
    return "".join(notes) + as_toml(entries(state))


def entries(state: State) -> dict[str, CallerEntry]:
    subjects: dict[str, list[Subject]] = {}
    for link in state.links:
        subjects.setdefault(link.caller, []).append(Subject(link.issuer, link.subject))
    return {
        name: CallerEntry(
            state.callers[name].role,
            state.callers[name].groups or None,
            tuple(subjects.get(name, ())),
            _live_terms(own, state.now),
        )
        for name, own in state.grants.items()
    }


def _live_terms(own: list[Grant], now: datetime) -> tuple[GrantTerms, ...]:
    live = sorted((grant for grant in own if grant.live(now)), key=lambda grant: grant.action)
    if damaged := next((grant for grant in live if grant.unreadable), None):
        raise Problem(
            Code.CONFLICT,
            f"The grant {damaged.id} is damaged, so a file would lack its "
            f"{', '.join(damaged.unreadable)}. Revoke it and add it again.",
        )
    return tuple({terms.meaning: terms for terms in map(GrantTerms.of, live)}.values())
