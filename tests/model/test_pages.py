"""A probe says "absent" only from an answer that is shown to hold every record."""

import pytest
from pydantic import ValidationError

from gateway.config.outcomes import HttpProbe
from tests.model.test_records import OTHER, OURS, find

MANY = [OTHER] * 30


@pytest.mark.parametrize("items", [[], [OTHER], None])
@pytest.mark.parametrize(
    "beside",
    [
        {"weiter": "x"},
        {"LastEvaluatedKey": {"id": 7}},
        {"done": False},
        {"status": "running"},
        {"page": 2},
        {"total": 1, "resume": 20},
        {"has_more": False, "has_previous": True},
        {"cursor": "x", "owner": {"projects": {"has_more": False}}},
        {"links": [{"rel": "next", "href": "/tasks/2"}]},
    ],
)
def test_what_is_not_understood_may_lead_to_another_page(items, beside):
    found = find({"items": items, **beside})
    assert found.happened is None and "probe.complete_when" in found.why
    assert find({"items": [OURS], **beside}).happened is True


def test_so_may_a_header_and_a_full_page_need_not_say_that_it_is_one():
    for name in ("x-resume-from", "cb-after", "content-range"):
        assert name in find([], found="body", headers=((name, "7"),)).why
    assert "full page of 30" in find(MANY, found="body").why
    assert find([OTHER], "GET /tasks?q={body.title}&n=1", "body").happened is None
    assert find({"items": [OTHER], "per_page": 1}).happened is None


@pytest.mark.parametrize(
    "beside",
    [
        {"has_more": False, "last_id": 2},
        {"response_metadata": {"next_cursor": ""}, "team": "t"},
        {"pageInfo": {"hasNextPage": False, "endCursor": "x"}},
        {"isLast": True},
        {"total_count": 30, "incomplete_results": False},
        {"meta": {"total_pages": 1, "page": 1, "per_page": 30}},
    ],
)
def test_a_list_that_says_where_it_ends_shows_absence(beside):
    assert find({"items": MANY, **beside}, headers=(("x-shard", "7"),)).happened is False


def test_so_does_an_answer_with_no_room_for_a_cursor():
    usual = tuple((name, "1") for name in ("date", "x-request-id", "x-ratelimit-remaining"))
    beside = {"ok": True, "status": "ok", "count": 0, "limit": 20, "title": "Claim 7", "c": None}
    assert find({"items": [], **beside}, headers=usual).happened is False
    assert find(MANY, found="body", headers=(("x-total-count", "30"),)).happened is False
    assert find({"exists": False, "region": "eu"}, found="body.exists").happened is False
    assert find({"id": 7, "total": 30, "refund": None}, found="body.refund").happened is False


def test_complete_when_decides():
    def happened(rule, **beside):
        return find({"items": MANY, "region": "eu", **beside}, complete_when=rule).happened

    assert happened("!body.weiter") is False
    assert happened("!body.weiter", weiter="x", has_more=False) is None
    assert happened("length(body.missing) < `50`") is None
    assert happened("status == `200`", nextSyncToken="x") is False
    with pytest.raises(ValidationError, match="is not status, headers or body"):
        HttpProbe(request="GET /{body.id}", found="body", complete_when="default")
