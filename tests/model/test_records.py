"""A probe finds this effect and no other, and says "not found" only where that is sure."""

import json
from datetime import UTC, datetime

import pytest

from gateway.config.outcomes import HttpProbe
from gateway.model import probes
from gateway.model.answers import records
from gateway.model.call import Call, Identity, Intent
from gateway.model.changes import claims
from gateway.model.effect import Binding, Terms
from gateway.model.messages import JSON_HEADERS, Answer, Request
from gateway.model.request.content import LazyContent
from tests.model.database import SECRET

SENT = {"title": "Claim 7", "amount": 20, "on": "2030-01-05", "customer": {"id": "c1"}}
SENT |= {"id": "o-1", "ticket": {"title": "Claim 7"}}
OURS = {"id": 1, "title": "Claim 7"}
OTHER = {"id": 2, "title": "Claim 7 reminder"}


def find(
    body, request="GET /tasks?q={body.title}", found="body.items", link="", headers=(), **more
):
    probe = HttpProbe(request=request, found=found, **more).stored()
    sent = Request("POST", "/customers/c1/tasks", "", JSON_HEADERS, json.dumps(SENT).encode())
    terms, intent = Terms(Binding(1), probe=probe), Intent("k", bytes(32), b"f", None)
    call = Call(
        Identity("c", "c"), "t", None, sent, LazyContent(sent, {"id": "c1"}), terms, intent, None
    )
    context = claims.ClaimContext(datetime(2030, 1, 1, tzinfo=UTC), "g", SECRET, "", None, "")
    wanted = probes.of_attempt(call, claims.first(None, call, context).after).wanted
    return records.find(
        probe, wanted, Answer(200, (("link", link), *headers), json.dumps(body).encode())
    )


@pytest.mark.parametrize(
    ("items", "happened"),
    [
        ([], False),
        ([OTHER], False),
        ([OTHER, OURS], True),
        ([OURS, OURS | {"id": 3}], None),
        ([{"id": 1}], True),
        ([{"id": 1}, {"id": 2}], None),
        ([{"title": None}], None),
        ([{"title": "<p>Cláim 7</p>"}], None),
        ([{"title": "Claim…"}], None),
        (["Claim 7 reminder"], None),
        ([{"title": "claim 7 "}], None),
        ([{"title": {"rendered": "Claim 7"}}], True),
        ([{"title": {"rendered": "<b>Claim 7</b>"}}], None),
    ],
)
def test_a_field_of_the_request_must_equal_the_records_member(items, happened):
    assert find({"items": items}).happened is happened


def test_the_one_match_is_the_answer():
    for body, found in (
        ({"items": [OTHER, OURS]}, "body.items"),
        ([OURS], "body"),
        (OURS, "status"),
    ):
        assert json.loads(find(body, found=found).record) == OURS
    assert find(OTHER, found="status").happened is False


def test_where_picks_among_what_is_found():
    where = {"meta": {"name": "{body.title}"}, "total": "{body.amount}", "kind": "task"}
    ours = {"meta": {"name": "Claim 7"}, "total": "20.00", "kind": "task"}
    others = [ours | {"total": 21}, ours | {"kind": "note"}, {"total": 20, "kind": "task"}]
    assert find({"items": others}, "GET /tasks", where=where).happened is False
    assert json.loads(find({"items": [*others, ours]}, "GET /tasks", where=where).record) == ours
    assert find({"items": [OURS]}, where={"titel": "{body.title}"}).happened is None


@pytest.mark.parametrize(
    ("request_line", "record", "happened"),
    [
        ("GET /customers/{path.id}/tasks?q={body.title}", OURS, None),
        ("GET /customers/{path.id}/tasks?q={body.title}", OTHER, False),
        ("GET /tasks?customer={body.customer.id}", OURS, True),
        ("GET /tasks?customer={path.id}", OURS, None),
        ("GET /tasks?customer={path.id}", OURS | {"customer": "c1"}, True),
        ("GET /tasks?id={body.id}", OURS, None),
        ("GET /tasks?q={body.ticket.title}", OURS, True),
        ("GET /tasks?q={body.ticket.title}", OTHER, None),
        ("GET /tasks?on={body.on}", {"on": "2030-01-05T00:00:00Z"}, None),
    ],
)
def test_a_member_that_only_looks_different_frees_no_key(request_line, record, happened):
    assert find({"items": [record]}, request_line).happened is happened


@pytest.mark.parametrize(
    "more",
    [
        {"has_more": True},
        {"total": 30},
        {"paging": {"next": {"after": 5}}},
        {"nextPageToken": "x"},
        {"meta": {"pagination": {"next": 2}}},
        {"total_pages": 2},
        {"paging": {"pages": 3}},
        {"offset": "itr1"},
        {"incomplete_results": True},
        {"pageInfo": {"hasNextPage": True}},
    ],
)
def test_an_effect_may_be_on_the_next_page(more):
    assert find({"items": [OTHER], **more}).happened is None
    assert find({"items": [OURS], **more}).happened is True
    assert (
        find(
            {
                "items": [OTHER],
                "has_more": False,
                "next": None,
                "total": 1,
                "offset": 0,
                "total_pages": 1,
            }
        ).happened
        is False
    )
    assert find([OTHER], found="body", link='</tasks?page=2>; rel="next"').happened is None


def test_a_count_a_flag_and_a_failure():
    assert [find({"count": n}, found="body.count").happened for n in (0, 1, 2)] == [
        False,
        True,
        None,
    ]
    assert find({"id": 57, "title": "Claim 7"}, found="body.id").happened is True
    assert find({"account": 57}, found="body.account").happened is True
    assert find({"count": 1}, found="body.count").record is None
    assert find({"ok": False}, found="body.ok").happened is False
    assert find({"ok": False, "error": "invalid_auth"}, found="status").happened is None
    assert find({"items": [], "errors": [{"message": "timeout"}]}).happened is None


@pytest.mark.parametrize(
    ("body", "found", "happened"),
    [
        ({"result": []}, "body", False),
        ({"result": "[]"}, "body.result", False),
        ({"result": [OURS]}, "body", True),
        ({"result": json.dumps({"items": [OURS]})}, "body.items", True),
        ({"result": json.dumps({"ok": False})}, "body", None),
        ({"result": "No tasks found"}, "body.result", None),
        ({"count": "0"}, "body.count", False),
        ({"items": [], "total": 0}, "body", None),
    ],
)
def test_a_wrapper_is_no_record(body, found, happened):
    assert find(body, found=found).happened is happened
