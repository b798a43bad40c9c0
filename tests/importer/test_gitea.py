"""docs/openapi.md, typed into a shell against a real Gitea. Only its ports are changed."""

import base64
import os
import re
import signal
import subprocess
import sys
import tomllib
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from requests.exceptions import RetryError

from tests import ROOT
from tests.importer.gitea import Gitea
from tests.support.deployment import COMMAND
from tests.support.ports import ReservedPort
from tests.support.relay import CUT_AFTER
from tests.support.waiting import until

NOTES = "/repos/ann/notes"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def edit(file, shown):
    """Give an operation the settings that the page shows. Returns those that were not suggested."""
    head, match, *settings = shown.splitlines()
    text = file.read_text()
    [section] = re.findall(rf"{re.escape(head)}.*\n{re.escape(match)}\n(?:.+\n)*", text)
    edited = section + "".join(f"{line}\n" for line in settings)
    file.write_text(text.replace(section, edited))
    return [line for line in settings if f"# {line}\n" not in section]


@pytest.fixture(scope="module")
def gitea(tmp_path_factory):
    with Gitea() as started:
        yield started.start(tmp_path_factory.mktemp("gitea"))


@pytest.fixture(scope="module")
def followed(gitea, tmp_path_factory):
    """The page, followed to its end."""
    folder = tmp_path_factory.mktemp("how-to")
    with closing(ReservedPort()) as port, pytest.MonkeyPatch.context() as patch:
        page = (ROOT / "docs/openapi.md").read_text()
        ports = {"3000": gitea.relay.port, "8470": port.number}
        page = re.sub(r"(?<=:)(3000|8470)\b", lambda shown: str(ports[shown[0]]), page)
        page = page.replace("init --openapi", f"init --listen 127.0.0.1:{port.number} --openapi")
        importing, granting, planning = blocks(page, "sh")
        patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        patch.setenv("GITEA_TOKEN", gitea.token)
        patch.setenv("no_proxy", "*")

        subprocess.run(["bash", "-ec", importing], cwd=folder, check=True)
        file = folder / "gateway.toml"
        own = [edit(file, shown) for shown in blocks(page, "toml")]
        assert [len(lines) for lines in own] == [0, 2, 0, 0, 1]

        script = f"trap 'kill $(jobs -p); wait' EXIT\n{granting}\necho token $TOKEN\nread || true"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        shell = subprocess.Popen(["bash", "-ec", script], cwd=folder, process_group=0, **pipes)
        try:
            token = next(line.split()[1] for line in shell.stdout if line.startswith("token "))
            patch.setenv("TOKEN", token)
            url, own = f"http://127.0.0.1:{port.number}", {"Authorization": f"Bearer {token}"}
            with httpx.Client(base_url=url, headers=own, timeout=60) as http:
                until(lambda: is_ready(http))
                exec(*blocks(page, "python"), names := {})
                with closing(names["git"]):
                    yield SimpleNamespace(**names, http=http, file=file, planning=planning)
            shell.communicate(timeout=90)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()


def is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/readyz").is_success


def titles(gitea, word):
    found = gitea.api.get(f"{NOTES}/issues", params={"q": word}).json()
    return [issue["title"] for issue in found]


def test_an_issue_whose_answer_is_lost_is_opened_once(gitea, followed):
    assert titles(gitea, "certificate") == ["Renew the certificate"]
    trap = gitea.relay.trap(b"Rotate the keys", then=CUT_AFTER)
    # PyGithub sends a POST again after a 502, ten times.
    with pytest.raises(RetryError):
        followed.notes.create_issue("Rotate the keys")
    assert trap.sprung
    [doubt] = followed.http.get("/v1/effects", params={"state": "in_doubt"}).json()["effects"]
    assert doubt["action"] == "git.issue_create_issue"
    assert titles(gitea, "Rotate") == ["Rotate the keys"]


def test_the_client_pages_through_the_gateway(gitea, followed):
    names = [f"label-{n}" for n in range(5)]
    for name in names:
        gitea.api.post(f"{NOTES}/labels", json={"name": name, "color": "#000000"})
    assert len(gitea.api.get(f"{NOTES}/labels", params={"page": 1}).json()) == 2
    assert [label.name for label in followed.notes.get_labels()] == names


def test_a_nested_file_is_written_once_though_an_answer_is_lost(gitea, followed):
    path = "docs/guides/setup.md"
    trap = gitea.relay.trap(b"Add the guide", then=CUT_AFTER)

    def create():
        new = {"message": "Add the guide", "content": base64.b64encode(b"one").decode()}
        key = {"Idempotency-Key": "guide"}
        return followed.http.post(f"/tools/git{NOTES}/contents/{path}", json=new, headers=key)

    created = until(lambda: (answer := create()).is_success and answer.json())
    assert trap.sprung and created["path"] == path
    for _ in range(2):
        followed.notes.update_file(path, "Mend the guide", "two", created["sha"])
    assert followed.notes.get_contents(path).decoded_content == b"two"
    commits = gitea.api.get(f"{NOTES}/commits", params={"path": path})
    assert commits.headers["x-total-count"] == "2"


def test_the_suggested_undo_deletes_the_issue_by_its_number(gitea, followed):
    # An issue elsewhere makes each later id differ from its number.
    gitea.api.post("/user/repos", json={"name": "other"}).raise_for_status()
    gitea.api.post("/repos/ann/other/issues", json={"title": "Other"}).raise_for_status()
    made = followed.notes.create_issue("Mistaken")
    gitea.api.post(f"{NOTES}/issues", json={"title": "Mistaken too"}).raise_for_status()
    assert made.id == made.number + 1
    command = [*COMMAND, "effects", "undo", made.raw_headers["effect-id"]]
    subprocess.run(command, cwd=followed.file.parent, check=True)
    assert titles(gitea, "Mistaken") == ["Mistaken too"]


def test_no_other_write_passes(gitea, followed):
    for method, path in (("DELETE", NOTES), ("POST", "/not/described")):
        answer = followed.http.request(
            method, f"/tools/git{path}", headers={"Idempotency-Key": "k"}
        )
        assert answer.headers["effect-problem"] == "denied"
    assert gitea.api.get(NOTES).is_success


def test_importing_again_finds_nothing_to_change(gitea, followed):
    text, folder = followed.file.read_text(), followed.file.parent
    assert subprocess.check_output(["bash", "-ec", followed.planning], cwd=folder) == b""
    paths = httpx.get(gitea.api.base_url.copy_with(path="/swagger.v1.json")).json()["paths"]
    writes = sum(method != "get" for item in paths.values() for method in item)
    assert len(tomllib.loads(text)["tools"]["git"]["operations"]) == writes
    assert gitea.token not in text


def test_rolling_out_goes_as_documented(gitea, tmp_path):
    with closing(ReservedPort()) as port:
        page, ports = (ROOT / "docs/rolling-out.md").read_text(), {"3000": gitea.relay.port}
        page = re.sub(
            r"(?<=:)(3000|8470)\b", lambda shown: str(ports.get(shown[0], port.number)), page
        )
        (tmp_path / "gateway.toml").write_text(*blocks(page, "toml"))
        script = "\n".join(["trap 'kill $(jobs -p); wait' EXIT", *blocks(page, "sh")])
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = os.environ | {"PATH": path, "GITEA_TOKEN": gitea.token, "no_proxy": "*"}
        place = {"cwd": tmp_path, "env": env, "process_group": 0, "text": True}
        shell = subprocess.Popen(["bash", "-ec", script], stdout=subprocess.PIPE, **place)
        try:
            printed = shell.communicate(timeout=300)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert (shell.returncode, printed.count("201\n")) == (0, 5)
    words = " ".join(printed.split())
    for line in blocks(page, "text")[0].splitlines():
        assert " ".join(line.removesuffix("...").split()) in words
    counts = [len(titles(gitea, word)) for word in ("Disk", "Backup", "expires")]
    assert counts == [2, 1, 1]
