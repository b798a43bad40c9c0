"""Making the report, in one pass over the observed calls."""

import asyncio
from collections import defaultdict

from gateway.admin import callers
from gateway.admin.apply import state
from gateway.admin.report import grants
from gateway.admin.report.counting import Counts
from gateway.admin.report.operations import OperationDrafts
from gateway.admin.report.views import Report
from gateway.authority.access import AUDITORS, Access
from gateway.model.call import Identity
from gateway.model.grants import is_withdrawn
from gateway.model.observations import Observation
from gateway.model.receipt_filter import ReceiptFilter
from gateway.store import authority, observations

_PAGE_SIZE = 250


async def report(access: Access, identity: Identity | None, where: ReceiptFilter) -> Report:
    counts, operations = Counts(), OperationDrafts(access.config)
    used: defaultdict[str, set[str]] = defaultdict(set)

    def add(page: list[Observation]) -> None:
        for seen in page:
            action = operations.add(seen, counts.add(seen))
            # An attempt that a later one followed has no request left to name its operation by.
            if action and not seen.was_followed:
                used[seen.caller].add(action)

    async with access.reading(identity, AUDITORS) as (tx, _):
        if where.tool is not None:
            access.check_tool(where.tool)
        if where.caller is not None:
            await callers.known(tx, where.caller)
        now = await state.read(access.config, tx)
    after: int | None = 0
    while after is not None:
        async with access.reading(identity, AUDITORS) as (tx, _):
            page, after = await observations.page(tx, where, after, _PAGE_SIZE)
        await asyncio.to_thread(add, page)
    async with access.reading(identity, AUDITORS) as (tx, _):
        for caller, actions in used.items():
            live = [each for each in now.grants.get(caller, ()) if each.live(now.now)]
            revoked = await authority.revoked_patterns(tx, caller)
            actions -= {each for each in actions if is_withdrawn(each, live, revoked)}
    return Report(
        calls=[each for _, each in sorted(counts.calls.items())],
        duplicates=[each for _, each in sorted(counts.duplicates.items())],
        keys=operations.text(),
        grants=grants.draft(access.config, now, used),
    )
