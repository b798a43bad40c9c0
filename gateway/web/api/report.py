"""/v1/report"""

from gateway.admin.report import reporting
from gateway.admin.report.views import Report
from gateway.model.receipt_filter import ReceiptFilter
from gateway.web.api.routing import TheAccess, Who, make_router

router = make_router("receipts")


@router.get("/report")
async def report(
    access: TheAccess,
    who: Who,
    tool: str | None = None,
    caller: str | None = None,
    since: str | None = None,
    until: str | None = None,
) -> Report:
    """What enforcing would have done with the calls that were observed. For auditors."""
    where = ReceiptFilter.parse(
        caller=caller or None, tool=tool or None, since=since or None, until=until or None
    )
    return await reporting.report(access, who, where)
