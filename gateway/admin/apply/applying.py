"""Planning a file, and carrying the plan out in one transaction."""

import asyncio
from functools import partial

from gateway.admin import barrier
from gateway.admin.apply import plan_warnings, reading, state, views
from gateway.admin.apply.file import CallerEntry
from gateway.admin.apply.plan import Plan, Regrouping
from gateway.admin.apply.views import Applied
from gateway.admin.authority_edit import Edit
from gateway.admin.subject_links import Subject
from gateway.admin.views import Barrier, NewToken
from gateway.authority.access import AUDITORS, OPERATORS, Access
from gateway.config.settings import Config
from gateway.model.changes.actions import Actor
from gateway.model.grant_text import GrantTerms
from gateway.model.grants import Caller, Grant
from gateway.store import authority, search
from gateway.store.postgres.database import Transaction
from gateway.store.subject_links import SubjectLink


async def apply(
    access: Access,
    actor: Actor,
    name: str,
    content: bytes,
    *,
    only_plan: bool = False,
    prune: bool = False,
    wait: bool = False,
) -> Applied:
    """`name` is what messages call the file. Threads keep a large one from stalling a replica."""
    file = await asyncio.to_thread(reading.read, name, content)
    make_plan = partial(Plan, access.config, file, prune=prune, by=actor.identity)
    async with access.acting(actor, AUDITORS if only_plan else OPERATORS) as (tx, _):
        present = await state.read(access.config, tx)
    # Every call waits for a change of authority, so as much as possible is done before it.
    plan = await asyncio.to_thread(make_plan, present)
    if only_plan or not plan.steps:
        return await asyncio.to_thread(_described, access.config, plan, {})
    async with access.changing_authority(actor) as tx:
        if not plan.holds(await authority.version(tx), tx.now):
            plan = make_plan(await state.read(access.config, tx))
        tokens, new_ids = await _carry_out(tx, actor, plan)
    done = await asyncio.to_thread(_described, access.config, plan, new_ids)
    left = await _admitted_earlier(access, plan, wait)
    return done.model_copy(update={"tokens": tokens, **dict(left)})


async def _carry_out(
    tx: Transaction, actor: Actor, plan: Plan
) -> tuple[list[NewToken], dict[int, str]]:
    changed = {step.caller for step in plan.steps}
    edit = Edit(tx, actor, [each for name in changed for each in plan.state.grants.get(name, ())])
    tokens, new_ids = [], {}
    for position, step in enumerate(plan.steps):
        name = step.caller
        match what := step.what:
            case CallerEntry() if what.subjects:
                edit.add_tokenless_caller(name, what.role, what.groups or ())
            case CallerEntry():
                token = edit.add_caller(name, what.role, what.groups or ())
                tokens.append(NewToken(caller=name, token=token))
            case Caller():
                edit.revoke_caller(name)
            case Regrouping():
                edit.set_groups(what.caller, what.groups)
            case Subject():
                edit.link(name, what.issuer, what.subject)
            case SubjectLink():
                edit.unlink(what)
            case GrantTerms():
                new_ids[position] = edit.add_grant(name, what).id
            case Grant():
                edit.revoke_grant(what)
    await edit.save()
    return tokens, new_ids


def _described(config: Config, plan: Plan, new_ids: dict[int, str]) -> Applied:
    return Applied(
        differs=bool(plan.steps),
        changes=views.described(plan.steps, new_ids),
        kept=views.described(plan.kept, {}),
        warnings=plan_warnings.warnings(config, plan),
        running=[],
        in_doubt=[],
    )


async def _admitted_earlier(access: Access, plan: Plan, wait: bool) -> Barrier:
    left = Barrier(running=[], in_doubt=[])
    names = {s.caller for s in plan.steps if isinstance(s.what, Caller | SubjectLink | Grant)}
    if names:
        async with access.database.transaction() as tx:
            names &= {effect.caller for effect in await search.unsettled(tx, search.Filter())}
    for name in sorted(names):
        own = await barrier.admitted_earlier(access, search.Filter(caller=name), wait)
        left.running += own.running
        left.in_doubt += own.in_doubt
    return left
