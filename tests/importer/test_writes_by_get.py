"""A write does not pass as a read because it comes by GET."""

import pytest

from gateway.model.problems import Problem
from tests.importer.support import api, post


@pytest.mark.parametrize(
    ("path", "get", "is_write"),
    [
        ("/jobs/1/cancel", {}, True),
        ("/jobs/1/cancel.json", {"operationId": "GetJobsCancel"}, True),
        ("/api/deleteUser", {}, True),
        ("/jobs/1:restart", {}, True),
        ("/a", {"operationId": "userLogout"}, True),
        ("/a", {"description": "<p>Sends the invoice again.</p>"}, True),
        ("/a", {"summary": "Get a new number", "responses": {"201": {}}}, True),
        ("/jobs/1", {}, False),
        ("/refunds", {"summary": "Refunds"}, False),
        ("/transfer", {"summary": "Retrieves the transfer"}, False),
        ("/a", {"summary": "Transfer details", "operationId": "accountGetTransfer"}, False),
        ("/push_mirrors", {}, False),
        ("/a", {"operationId": "getUpdate"}, False),
    ],
)
def test_a_get_that_says_it_acts_is_a_write(folder, path, get, is_write):
    found = folder.take(api({path: {"get": get}, "/other": post("other")}))
    assert folder.call(f"GET {path}").is_read != is_write
    assert any("taken for a write" in each.note for each in found.values()) == is_write


def test_a_get_is_refused_where_only_a_post_is_described(folder):
    reads = {path: {"get": {}} for path in ("/notes", "/users/{id}", "/report.json")}
    paths = reads | {"/notes": post("note") | {"get": {}}, "/users/purge": post("purge")}
    folder.take(api(paths | {"/pay/{id}": post("pay"), "/report": post("report")}))
    for line in ("GET /pay/1?amount=5", "HEAD /pay/1", "GET /PAY//1/"):
        with pytest.raises(Problem, match="for the write pay"):
            folder.call(line)
    for path in ("/notes", "/users/purge", "/report.json", "/undescribed"):
        assert folder.call(f"GET {path}").is_read
