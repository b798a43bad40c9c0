"""An edit of operations lifts no limit unasked, and says which grants lose calls."""

import asyncio
import re

import pytest

from gateway.admin import key_changes
from gateway.authority.access import Access
from gateway.config.load import load
from gateway.model.changes.actions import Actor
from gateway.model.errors import GatewayError
from gateway.store.postgres.database import Database
from gateway.store.postgres.locate import locate
from tests.support.deployment import Deployment, problem

LIMIT = {"max": {"body.amount": 5}}
MCP, DENY = 'kind = "mcp"\n', 'unmatched = "deny"\n'
REFUND, WIDE = "POST /orders/{id}/refund", "POST /orders/{id}/{act}"


def tool(name, settings="", address=None, **operations):
    """An operation is its `match`, and then any more lines."""
    text = f'[tools.{name}]\nurl = "http://127.0.0.1:9/{address or name}"\n{settings}'
    for operation, given in operations.items():
        match, _, more = given.partition("\n")
        text += f"[tools.{name}.operations.{operation}]\n"
        text += f'match = "{match}"\n' * bool(match) + f"{more}\n"
    return text


@pytest.fixture(scope="module")
def site(tmp_path_factory, migrated_database):
    with Deployment(tmp_path_factory.mktemp("edits"), migrated_database(), "") as deployment:
        deployment.start()
        yield deployment


def serve(site, tools, confirmed=False):
    """What start-up and a reload say of it."""

    async def register(config, endpoint):
        access = Access(config, Database(endpoint, 1))
        try:
            return await key_changes.register(access, Actor("test"), confirmed)
        finally:
            await access.database.close()

    site.configure(tools)
    config = load(site.folder / "gateway.toml")
    with locate(config.server) as endpoint:
        try:
            return "; ".join(asyncio.run(register(config, endpoint)))
        except GatewayError as error:
            return f"refused: {error}"


def lifts(old, new):
    return rf"refused: .*calls of \w+\.{old} would be (\w+\.)?{new}, past the limits of"


# Each has the caller's grants, the tool as it is served in turn, and what the last edit is told.
EDITS = {
    "deleted": ({"*": {}, "refund": LIMIT}, [{"refund": REFUND}, {}], lifts("refund", "post")),
    "renamed": (
        {"*": {}, "refund": {"approve_over": {"body.amount": 5}}},
        [{"refund": REFUND}, {"back": REFUND}],
        lifts("refund", "back"),
    ),
    "renamed_in_two_steps": (
        {"*": {}, "refund": LIMIT},
        [{"settings": DENY} | each for each in ({"refund": REFUND}, {}, {"back": REFUND})],
        lifts("refund", "back"),
    ),
    "narrowed": (
        {"act": {}, "refund": LIMIT},
        [{"act": WIDE, "refund": REFUND + when} for when in ("", '\nwhen = "body.full"')],
        lifts("refund", "act"),
    ),
    "added": ({"*": {}, "post": LIMIT}, [{}, {"refund": REFUND}], lifts("post", "refund")),
    "made_a_read": (
        {"refund": {"budgets": ["calls=5/day"]}},
        [{"refund": REFUND}, {"refund": f"{REFUND}\neffect = false"}],
        lifts("refund", "reads"),
    ),
    "budget_begins_anew": (
        {name: {"budgets": ["calls=5/day"]} for name in ("refund", "back")},
        [{"refund": REFUND}, {"back": REFUND}],
        lifts("refund", "back"),
    ),
    "mcp": (
        {"*": {}, "large": LIMIT},
        [{"settings": MCP, "large": 'pay\nwhen = "body.large"'}, {"settings": MCP}],
        lifts("large", "pay"),
    ),
    "forbidden": (
        {"act": {}},
        [{"act": WIDE, "refund": REFUND}, {"act": WIDE}],
        r"refused: .* would allow calls of forbidden.refund, as forbidden.act",
    ),
    "write_by_get": (
        {"get": {}},
        [{"settings": DENY, "wipe": "GET /wipe\neffect = true"}, {"settings": DENY}],
        r"refused: .* would allow calls of write_by_get.wipe, as write_by_get.get",
    ),
    "open_to_get": (
        {"get": {}},
        [{"settings": DENY, "wipe": "POST /wipe\ndeny_get = true"}, {"settings": DENY}],
        r"refused: .* would allow calls of open_to_get.wipe, as open_to_get.get",
    ),
    "limit_is_kept": (
        {"*": {}, "refund": LIMIT, "back": {"max": {"body.amount": 4}}},
        [{"refund": REFUND}, {"back": REFUND}],
        "$",
    ),
    "broad_limit": ({"*": LIMIT}, [{"refund": REFUND}, {"back": REFUND, "act": WIDE}], "$"),
    "gone": (
        {"*": {}, "refund": LIMIT},
        [{"settings": DENY, "refund": REFUND}, {"settings": DENY}],
        r"[^:]* \(gone.refund\) loses calls of gone.refund that now match no operation$",
    ),
    "lost": (
        {"refund": LIMIT},
        [{"refund": REFUND}, {"back": REFUND}],
        r"[^:]* loses calls of lost.refund that are now lost.back$",
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_judged_by_the_grants(site, name):
    grants, (*earlier, last), expected = EDITS[name]
    caller = site.caller(action=None)
    serve(site, "", confirmed=True)
    for action, limits in grants.items():
        site.grant(caller, f"{name}.{action}", **limits)
    for each in earlier:
        assert "refused" not in serve(site, tool(name, **each))

    said = serve(site, tool(name, **last))
    assert re.match(expected, said), said
    if said.startswith("refused"):
        assert serve(site, tool(name, **last)) == said
        serve(site, tool(name, **last), confirmed=True)
    assert serve(site, tool(name, **last)) == ""


def test_an_ended_grants_limit_holds_against_a_renamed_tool(site):
    caller = site.caller(action="shop*")
    site.revoke(site.grant(caller, "shop.refund", **LIMIT))
    serve(site, tool("shop", refund=REFUND), confirmed=True)
    said = serve(site, tool("shop2", address="shop", refund=REFUND))
    assert re.match(lifts("refund", "refund"), said), said


def test_check_and_serve_name_the_grant_that_loses_a_read(site):
    serve(site, tool("git"), confirmed=True)
    reader = site.caller(action="git.get")
    site.configure(tool("git", version="GET /version"))
    told = f"{reader.grant} (git.get) loses calls of git.get that are now git.version"

    assert told in site.cli("check", "--database").stderr
    (replica,) = site.start()
    assert told in replica.log
    assert problem(reader.call("git/version", None, method="GET", via=replica)) == (403, "denied")
