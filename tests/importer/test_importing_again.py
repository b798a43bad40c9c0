"""An import adds what is new. It changes nothing that is there, and says what differs."""

import os
import re

import pytest

from gateway.cli import import_report
from gateway.importer import config_file, description
from gateway.model.errors import GatewayError
from tests.importer.support import URL, api, post
from tests.support.deployment import launcher

NAMES = ("pay", "refund", "wipe", "note", "old", "move")
FIRST = {f"/{name}/{{id}}": post(name) for name in NAMES}


def verdicts(findings):
    return {name: each.verdict for name, each in findings.items()}


def test_the_same_description_changes_nothing(folder):
    folder.take(api(FIRST))
    before = folder.text
    assert folder.take(api(FIRST)) == {}
    assert folder.text == before


def test_edits_are_kept_and_changes_are_shown(folder):
    folder.take(api(FIRST))
    folder.edit('"POST /pay/{id}"\n', '"POST /pay/{order...}"  # ours\nkey = ["path.order"]\n')
    folder.edit("operations.refund]", "operations.give_back]")
    folder.edit('[tools.api.operations.wipe]\nmatch = "POST /wipe/{id}"\ndeny_get = true\n', "")
    folder.edit('"POST /note/{id}"\n', '"POST /note/{id}"\nwhen = "body.kind == \'short\'"\n')
    edited = (
        (folder.text + '[tools.other]\nurl = "https://b.example"').replace("\n", "\r\n").encode()
    )
    folder.file.write_bytes(edited)
    folder.file.chmod(0o640)
    second = {path: each for path, each in FIRST.items() if path not in ("/old/{id}", "/move/{id}")}
    second |= {"/pay/{id}": post("charge"), "/v2/move/{id}": post("move"), "/ship": post("ship")}
    expected = {"wipe": "removed", "note": "edited", "old": "undescribed", "move": "changed"}

    assert verdicts(folder.take(api(second), write=False)) == expected | {"ship": "new"}
    assert folder.file.read_bytes() == edited
    assert verdicts(folder.take(api(second))) == expected | {"ship": "new"}
    written = folder.file.read_bytes()
    assert written.startswith(edited) and written.count(b"\n") == written.count(b"\r\n")
    assert folder.file.stat().st_mode & 0o777 == 0o640
    assert list(folder.matches) == ["pay", "give_back", "note", "old", "move", "ship"]
    assert folder.call("POST /wipe/1").unmatched.is_refused
    assert verdicts(folder.take(api(second))) == expected


def test_a_new_operation_takes_no_calls_from_a_key_or_from_ones_own_operation(folder):
    folder.take(api(FIRST))
    folder.edit('"POST /pay/{id}"\n', '"POST /pay/{id}"\nkey = ["path.id"]\n')
    folder.file.write_text(f'{folder.text}[tools.api.operations.own]\nmatch = "POST /a/{{b...}}"\n')
    more = {"/pay/all": post("payAll"), "/a/b": post("ab"), "/note/all": post("noteAll")}
    found = folder.take(api(FIRST | more | {"/refund/{other}?all": post("refund")}))
    assert (found["pay_all"].verdict, found["ab"].verdict) == ("left out", "left out")
    assert found["note_all"].note == "It takes some calls from note."
    assert [folder.call(f"POST {at}").operation for at in more] == ["pay", "own", "note_all"]
    folder.edit('[tools.api.operations.note_all]\nmatch = "POST /note/all"\ndeny_get = true\n', "")
    assert "may run as note," in folder.take(api(FIRST | more))["note_all"].note
    assert folder.call("POST /refund/1").operation == "refund"
    assert folder.call("POST /refund/1?all").operation.startswith("refund_")


def test_new_operations_are_placed_as_the_old_ones_are(folder):
    servers = [{"url": f"{URL}/v1"}]
    folder.take(api(FIRST, servers=servers))
    folder.edit(f'"{URL}/v1"', '"${UNSET_ADDRESS}"')
    assert folder.take(api(FIRST | {"/b": post("b")}, servers=servers))["b"].match == "POST /b"


def test_a_server_that_has_moved_is_told_until_the_operator_acts(folder):
    def warned(url):
        described = description.read(folder.save(api(FIRST, servers=[{"url": url}])))
        added = config_file.import_into(folder.file, "api", described, None, (), True)
        return "".join(import_report.consequences("api", added))

    folder.take(api(FIRST), "http://127.0.0.1:9")
    assert warned(f"{URL}/") == ""
    for url in ("https://eu.example.com", f"{URL}/v2", f"{URL}/v2"):
        assert f"has moved from {URL} to {url}." in warned(url)
    assert folder.tool.url == "http://127.0.0.1:9"
    folder.edit("http://127.0.0.1:9", f"{URL}/v2")
    assert warned(f"{URL}/v2") == ""
    assert f"from {URL}/v2 to /v3." in warned("/v3")

    folder.file.write_text(re.sub("### server of api.*", "", folder.text))
    assert "is not the tool's url, but https://b.example." in warned("https://b.example")
    assert warned("https://b.example") == ""


@pytest.mark.parametrize(
    ("tool", "upstream", "cause"),
    [
        (f'api = {{ url = "{URL}" }}', None, "not in { braces }"),
        (f'api.url = "{URL}"', "https://b.example", "changes none of its settings"),
        (f'api = {{ url = "{URL}", kind = "mcp" }}', None, "takes no paths"),
        (f'other.url = "{URL}"', "b.example", "would not load: tools.api.url"),
    ],
)
def test_a_failed_import_leaves_the_file_as_it_was(folder, tool, upstream, cause):
    folder.file.write_text(before := f"[tools]\n{tool}\n")
    with pytest.raises(GatewayError, match=cause):
        folder.take(api(FIRST), upstream)
    assert folder.text == before
    assert sorted(each.name for each in folder.path.iterdir()) == ["description", "gateway.toml"]


def test_the_command_plans_and_then_writes_through_a_link(folder):
    def run(*arguments, status=0):
        done = launcher.run(arguments, folder.path, os.environ)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        return done

    folder.file.unlink()
    folder.save(b"{")
    assert "not valid JSON" in run("init", "--openapi", "description", status=1).stderr
    assert not folder.file.exists()

    (real := folder.path / "real.toml").write_text(before := f'[tools.api]\nurl = "{URL}"\n')
    folder.file.symlink_to(real)
    folder.save(api({"/a": post("a"), "/\x1b[2J/*": post("b")}))
    planned = run("tools", "import", "description", "--tool", "api", "--plan")
    assert planned.stdout.split()[:4] == ["new", "a:", "POST", "/a"]
    assert "\x1b" not in planned.stdout and "left out" in planned.stdout
    assert "api.post, whose grants and limits no longer apply" in planned.stderr
    assert real.read_text() == before
    assert run("tools", "import", "description", "--tool", "api").stdout == planned.stdout
    assert folder.file.is_symlink() and folder.matches == {"a": "POST /a"}
