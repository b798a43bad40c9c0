"""A model hears why its call was rejected."""

from effect_client.protocol import mcp_meta
from tests.web.mcp.support import Raw, text_of, verdict


def test_the_approvers_reason_is_in_the_result(site, book, ref):
    client = Raw(site.caller(approve_over={"body.amount": "5"}), "json")
    effect_id = client.call("create", ref, ref=ref, amount=9)["_meta"][mcp_meta.EFFECT_ID]
    site.operator.post(f"/v1/effects/{effect_id}/reject", reason="Not our order")
    result = client.call("create", ref, ref=ref, amount=9)
    assert verdict(result) == ("cancelled", "cancelled")
    assert "The approver's reason: Not our order" in text_of(result)
    assert result["_meta"][mcp_meta.PROBLEM]["rejection"] == "Not our order"
    assert not book[ref]
