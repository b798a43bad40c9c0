"""The product as users install it. `make test-packages` builds it, installs it and runs these."""

import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests import ROOT
from tests.support import programs


@pytest.fixture(scope="module")
def packages():
    folder = os.environ.get("TEST_PACKAGES_DIR")
    return Path(folder).absolute() if folder else programs.missing("`make test-packages`")


def run(*command, cwd):
    # Nothing may lead back to the checkout.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tracked(folder, under):
    """The files that git has in a folder, by their names in a wheel."""
    names = run("git", "ls-files", cwd=ROOT / folder).splitlines()
    return {f"{under}/{name}" for name in names if not name.endswith("_test.rego")}


def wheel_files(packages, project):
    """Its files, apart from the metadata, of which only the licence matters here."""
    [wheel] = packages.glob(f"{project}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    return {name for name in names if ".dist-info/" not in name}


def test_the_installed_gateway_needs_no_checkout(packages, tmp_path):
    """tests/cli/test_demo.py runs its demo."""
    installed = packages / "wheel"
    where = "from gateway import bundled; print(bundled.MIGRATIONS)"
    assert run(installed / "bin/python", "-c", where, cwd=tmp_path).startswith(str(installed))


def test_an_install_from_git_has_the_wheels_files_and_sets_a_gateway_up(packages, tmp_path):
    [site] = packages.glob("git/lib/python*/site-packages")
    assert all((site / name).exists() for name in wheel_files(packages, "effect_gateway"))
    command = (packages / "git/bin/effect-gateway", "init", "--upstream", "http://127.0.0.1:9")
    assert "egw_" in run(*command, cwd=tmp_path)


def test_the_wheel_holds_both_packages_the_migrations_the_policy_and_nothing_else(packages):
    files = wheel_files(packages, "effect_gateway")
    assert "gateway/_bundled/policies/default.wasm" in files
    assert "gateway/_bundled/migrations/versions/0001_first_schema.py" in files
    assert files == (
        tracked("gateway", "gateway")
        | tracked("clients/python/effect_client", "effect_client")
        | tracked("migrations", "gateway/_bundled/migrations")
        | tracked("policies", "gateway/_bundled/policies")
    )


def test_the_client_builds_and_works_without_the_gateway(packages, tmp_path):
    assert wheel_files(packages, "effect_client") == tracked(
        "clients/python/effect_client", "effect_client"
    )
    use = """
from importlib.util import find_spec
from effect_client.protocol.problems import Code
print(Code("payload_mismatch").next, find_spec("gateway"), find_spec("psycopg"))
"""
    assert run(packages / "client/bin/python", "-c", use, cwd=tmp_path) == "stop None None\n"
    assert "--key" in run(packages / "client/bin/effect-verify", "--help", cwd=tmp_path)


def test_the_client_alone_makes_one_effect_of_two_calls(packages, tmp_path, gateway, agent, ledger):
    use = f"""
from effect_client import Client
with Client({gateway.replicas[0].url!r}, {agent.token!r}) as client:
    for _ in range(2):
        answer = client.call("api", "POST", "/pay", key="k", headers={{"X-Test": {ledger.name!r}}})
        print(answer.replayed)
"""
    assert run(packages / "client/bin/python", "-c", use, cwd=tmp_path) == "False\nTrue\n"
    assert len(ledger) == 1
