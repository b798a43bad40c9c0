"""What a description's writes become."""

import gzip
import json
import tomllib

import pytest
import yaml

from gateway.model.errors import GatewayError
from gateway.model.problems import Problem
from tests.importer.support import URL, api, body, post

SHOP = api({"/orders/{id}/refunds": post("createRefund", summary="Rückerstattung")})
AS_YAML = yaml.safe_dump(SHOP, allow_unicode=True)
SAVED = {
    "gzip": gzip.compress(json.dumps(SHOP).encode()),
    "a byte order mark": json.dumps(SHOP, indent="\t").encode("utf-8-sig"),
    "UTF-16": json.dumps(SHOP).encode("utf-16"),
    "YAML from Windows": AS_YAML.replace("\n", "\r\n").encode("utf-16"),
    "YAML that 1.1 misreads": f"---\n{AS_YAML}x-a: [=, 2020-13-45, 0b_]\n".encode(),
    "YAML with a merge": f"""
        openapi: 3.0
        servers: [{{url: "{URL}"}}]
        x-base: &base {{post: {{operationId: createRefund, summary: Rückerstattung}}}}
        paths: {{"/orders/{{id}}/refunds": {{<<: *base}}}}
    """.encode(),
    "Swagger": {"swagger": 2.0, "host": "api.example.com", "paths": SHOP["paths"]},
}


@pytest.mark.parametrize("how", SAVED)
def test_a_description_is_read_as_it_was_saved(folder, how):
    folder.take(SAVED[how])
    assert folder.matches == {"create_refund": "POST /orders/{id}/refunds"}
    assert folder.tool.url == URL
    assert "# Rückerstattung\n" in folder.text


@pytest.mark.parametrize(
    ("path", "facts", "match"),
    [
        ("/f/{filepath}", {}, "/f/{filepath...}"),
        ("/f/{x}", {"description": "path of the file to create"}, "/f/{x...}"),
        ("/f/{x}", {"x-multi-segment": True}, "/f/{x...}"),
        ("/f/{x}", {"schema": {"pattern": "^jobs/[^/]+$"}}, "/f/{x...}"),
        ("/f/{path}", {"schema": {"pattern": "^[^/]+$"}}, "/f/{path}"),
        ("/repos/r/branches/{branch}", {}, "/repos/r/branches/{branch...}"),
        ("/banks/b/branches/{branch}", {}, "/banks/b/branches/{branch}"),
        ("/{Bucket}/{Key+}", {}, "/{Bucket}/{Key...}"),
        ("/v1/{+name}:cancel", {}, "/v1/{name...}:cancel"),
        ("/v1/{name=shelves/*/books/**}", {}, "/v1/shelves/{shelves}/books/{books...}"),
        ("/a/{id}/b/{id}/{user.id}/{2nd:[0-9]+}", {}, "/a/{id}/b/{id_}/{user_id}/{_2nd}"),
        ("/users/:x", {"name": "x"}, "/users/{x}"),
        ("/café au lait/$batch", {}, "/caf%C3%A9%20au%20lait/$batch"),
    ],
)
def test_a_path_becomes_a_match(folder, path, facts, match):
    parameter = {"in": "path", "name": path.rpartition("{")[2][:-1], **facts}
    folder.take(api({path: post("write", parameters=[parameter])}))
    assert folder.matches == {"write": f"POST {match}"}


def test_a_parameter_with_slashes_does_not_take_the_calls_of_a_write_below_it(folder):
    branch = "/repos/r/branches/{branch}"
    found = folder.take(api({branch: post("rename"), f"{branch}/protection": post("protect")}))
    assert "may hold slashes" in found["rename"].note
    assert folder.call("POST /repos/r/branches/main/protection").operation == "protect"
    assert folder.call("POST /repos/r/branches/fix/one/protection").unmatched.is_refused


def test_a_query_or_fragment_tells_operations_apart(folder):
    def declared(place, *names):
        return [{"in": place, "name": name} for name in names]

    part = declared("query", "uploadId") + declared("header", "x-amz-copy-source")
    paths = {
        "/#X-Amz-Target=DynamoDB_20120810.PutItem": post("PutItem"),
        "/#X-Amz-Target=DynamoDB_20120810.DeleteItem": post("DeleteItem"),
        "/sns#Action=Publish": post("POST_Publish") | {"get": {"operationId": "GET_Publish"}},
        "/sns#Action=DeleteTopic": post("POST_DeleteTopic"),
        "/s3/{Key}": post("store"),
        "/s3/{Name}?acl": post("acl") | {"get": {}},
        "/s3/{Key}#uploadId": post("part", parameters=part),
        "/s3/{Key}#x-amz-copy-source&uploadId": post("copyPart", parameters=part),
    }
    folder.take(api(paths))
    calls = {
        "put_item": folder.call("POST /", x_amz_target="DynamoDB_20120810.PutItem"),
        "delete_item": folder.call("POST /", x_amz_target="DynamoDB_20120810.DeleteItem"),
        None: folder.call("POST /", x_amz_target="DynamoDB_20120810.DeleteTable"),
        "post_publish": folder.call("POST /sns", b"Action=Publish"),
        "post_delete_topic": folder.call("POST /sns", b"Action=DeleteTopic"),
        "get_publish": folder.call("GET /sns?Action=Publish"),
        "store": folder.call("POST /s3/k"),
        "acl": folder.call("POST /s3/k?acl"),
        "part": folder.call("POST /s3/k?uploadId=1"),
        "copy_part": folder.call("POST /s3/k?uploadId=1", x_amz_copy_source="b/k"),
    }
    assert [call.operation for call in calls.values()] == list(calls)
    assert all(call.intent for call in calls.values())
    assert folder.call("GET /s3/k?acl").action == "api.get"
    with pytest.raises(Problem, match="ambiguous"):
        folder.call("POST /sns?Action=DeleteTopic", b"Action=Publish")


def test_names_are_valid_and_depend_on_no_order(folder):
    paths = {
        "/a": post("repos/create-HTTPProxyURLs"),
        "/b/{id}": {"put": {}},
        "/c": post("Delete"),
        "/d": post("same"),
        "/e": post("Same"),
        "/f": post("long" * 20 + "One"),
        "/g": post("long" * 20 + "Two"),
        "/h": post("注文"),
    }
    found = {name: each.match for name, each in folder.take(api(paths), write=False).items()}
    folder.take(api(dict(reversed(paths.items()))))
    assert folder.matches == found and len(found) == len(paths)
    assert {"repos_create_http_proxy_urls", "put_b_id", "post_c", "post_h"} < found.keys()
    assert "same" not in found


def test_a_write_that_cannot_be_expressed_is_listed_with_its_cause(folder):
    causes = {
        "/a/{x}{y}": "where one parameter ends",
        "/b/*": "only wildcard",
        "/c/{x": "brace",
        "/d/../e": "refuses such a path",
        "/ok#again": "nothing tells its calls from those of post_ok",
        "/f?a.b=1": "cannot read a field",
    }
    found = folder.take(
        api({path: {"post": {}} for path in ("/ok", *causes)} | {"/t": {"trace": {}}})
    )
    assert list(folder.matches) == ["post_ok"]
    for path, cause in causes.items():
        assert cause in found[f"POST {path}"].note
        assert f"Left out: POST {path}." in folder.text
    assert found["TRACE /t"].verdict == "left out"


@pytest.mark.parametrize(
    ("upstream", "url", "match"),
    [
        (None, "https://eu.example.com/api", "/v1/{account}/pay"),
        ("http://127.0.0.1:1", "http://127.0.0.1:1", "/api/v1/{account}/pay"),
        ("http://127.0.0.1:1/api/v1/ac7", "http://127.0.0.1:1/api/v1/ac7", "/pay"),
        ("http://127.0.0.1:1/mounted", "http://127.0.0.1:1/mounted", "/v1/{account}/pay"),
    ],
)
def test_a_match_lies_below_the_tools_url(folder, upstream, url, match):
    server = {
        "url": "https://{region}.example.com/api/",
        "variables": {"region": {"default": "eu"}},
    }
    folder.take(api({"/v1/{account}/pay": post("pay")}, servers=[server]), upstream)
    assert (folder.tool.url, folder.matches) == (url, {"pay": f"POST {match}"})


@pytest.mark.parametrize(
    "url", ["/v1", "https://{tenant}.example.com", "https://a.example/${HOME}"]
)
def test_an_address_that_is_not_whole_must_be_given(folder, url):
    with pytest.raises(GatewayError, match="--upstream"):
        folder.take(api({"/a": post("a")}, servers=[{"url": url}]))


def test_its_text_stays_text(folder, monkeypatch):
    monkeypatch.setenv("SECRET", "leaked")
    odd = "a\"'`\\ ${SECRET} $${SECRET} ${file:x}\r\n[tools.evil]\nurl = 1\x00\x1b\x7f\u2028\ud800"
    value = odd[:-1]
    paths = {
        "/pay/${SECRET}": post(odd, summary=odd, requestBody=body(odd), responses={"201": {}}),
        f"/do?kind={value}": post("do", servers=[{"url": f"https://{odd}"}]),
        f"/{odd}": post("lost"),
    }
    schemes = {"key": {"type": "apiKey", "in": "header", "name": "X-Key", "description": odd}}
    schemes["odd"] = {"type": "apiKey", "in": "header", "name": odd}
    servers = [{"url": URL}, {"url": odd}]
    extra = {"info": {"title": odd}, "components": {"securitySchemes": schemes}, "servers": servers}
    folder.take(api(paths, **extra))
    assert folder.text.replace("\n", "").isprintable()
    folder.turn_on("key", "window_seconds", "subject", "superseded_by")
    written = tomllib.loads(folder.text)["tools"]
    assert list(written) == ["api"] and "${" not in repr(written)
    assert "leaked" not in repr(folder.tool)
    assert folder.call("POST /pay/$7").operation is not None
    assert folder.call(f"POST /do?kind={''.join(f'%{b:02X}' for b in value.encode())}").operation


def test_suggestions_are_off_until_they_are_turned_on(folder, monkeypatch):
    token = {"description": "Makes the request idempotent."}
    header = {"in": "header", "name": "X-Idempotency-Key"}
    listed = {"responses": {"200": {"content": {"*/*": {"schema": {"type": "array"}}}}}}
    paths = {
        "/tags": post("createTag", requestBody=body("name", ClientToken=token)),
        "/tags/{name}": {"get": {}, "put": {"operationId": "set"}, "delete": {"operationId": "rm"}},
        "/pays": post("createPay", requestBody=body("to", "reference"), parameters=[header])
        | {
            "get": listed
            | {"parameters": [{"in": "query", "name": n} for n in ("to", "reference")]}
        },
        "/jobs/{id}/pause": post("pause"),
    }
    schemes = {"securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "X-Key"}}}
    folder.take(api(paths, components=schemes))
    for each in tomllib.loads(folder.text)["tools"]["api"]["operations"].values():
        assert each.keys() - {"deny_get"} == {"match"}

    monkeypatch.setenv("API_TOKEN", "secret")
    folder.turn_on(r"\w+")
    tool, named = folder.tool, folder.tool.operations
    assert (tool.headers, tool.key_header) == ({"x-key": "secret"}, "x-idempotency-key")
    assert named["create_tag"].key_field == "body.ClientToken"
    assert named["create_tag"].probe.request == "GET /tags/{body.name}"
    assert named["create_pay"].probe.request == "GET /pays?reference={body.reference}"
    assert (named["set"].subject, named["set"].superseded_by) == ("path.name", ("set", "rm"))
    assert not named["pause"].key
    requests = [
        ("/tags/a", b"v=1"),
        ("/tags/b", b"v=1"),
        ("/tags/a", b"v=2"),
        ("/tags/a?q", b"v=1"),
    ]
    keys = [folder.call(f"PUT {path}", form).intent.key_digest for path, form in requests * 2]
    assert len(set(keys)) == 4 and keys[:4] == keys[4:]


@pytest.mark.parametrize(
    ("item", "members", "chosen"),
    [
        ("/tasks/{taskId}", ["id"], "id"),
        ("/tasks/{task_id}", ["id", "taskId"], "taskId"),
        ("/entries/{entry}", ["id"], "id"),
        ("/issues/{index}", ["id", "number"], "number"),
        ("/issues/{index}", ["id"], None),
        ("/user_roles/{role_id}", ["id"], None),
        ("/tokens/{token}", ["id", "token"], None),
        ("/tasks/{id}", [], None),
        ("/payments/{id}", ["id"], None),
        ("/emails/{id}", ["id"], None),
    ],
)
def test_an_undo_is_suggested_only_with_the_member_that_names_the_record(
    folder, item, members, chosen
):
    collection, _, name = item.removesuffix("}").partition("/{")
    string = {"type": "string"}
    answers = {"201": body(**dict.fromkeys(members, string))}
    delete = {"parameters": [{"in": "path", "name": name, "schema": string}]}
    folder.take(api({collection: post("make", responses=answers), item: {"delete": delete}}))
    folder.turn_on("undo")
    undo = folder.tool.operations["make"].undo
    assert (undo and undo.request) == (chosen and f"DELETE {collection}/{{answer.{chosen}}}")


def test_no_suggestion_lets_another_call_free_the_key_of_one_that_it_did_not_undo(folder):
    def methods(**named):
        return {method: {"operationId": name} for method, name in named.items()}

    paths = {
        "/pay/{id}": methods(post="pay"),
        "/charges/{id}": methods(post="createCharge", delete="dropCharge"),
        "/repos/{repo}/issues/{id}": methods(patch="editIssue", delete="deleteIssue"),
        "/notes/{id}": methods(patch="editNote", delete="deleteNote"),
    }
    folder.take(api(paths))
    folder.turn_on("key", "window_seconds", "subject", "superseded_by")
    assert {name: e.superseded_by for name, e in folder.tool.operations.items() if e.key} == {
        "create_charge": ("drop_charge",),
        "drop_charge": ("create_charge", "drop_charge"),
        "edit_note": ("edit_note", "delete_note"),
    }
