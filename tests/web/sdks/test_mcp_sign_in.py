"""An MCP client with no token finds its issuer, and the token that it gets opens one server."""

import asyncio
import json
from contextlib import ExitStack

import httpx
import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth, RegisteredClient, ServerSettings
from mcp.client.streamable_http import streamable_http_client

from tests.support.deployment import Deployment, Replica
from tests.support.real_issuer import real_issuer
from tests.support.tool import Say
from tests.web.mcp.support import asynchronous, keyed, verdict

TOOLS = """
[oidc.cluster]
issuer = "https://127.0.0.1:1"
audience = "effect-gateway"
token_file = "token"

[oidc.staff]
issuer = "{issuer}"
audience = "effect-gateway"
scopes = ["tools"]

[tools.shop]
kind = "mcp"
url = "{url}"

[tools.bank]
kind = "mcp"
url = "{url}"
"""
WELL_KNOWN = "/.well-known/oauth-protected-resource"

_http = httpx.Client(trust_env=False, timeout=60)


@pytest.fixture(scope="module")
def office(tmp_path_factory, migrated_database, api):
    """Its first replica has a `public_url`, and its second has none."""
    with ExitStack() as stack:
        issuer, folder = stack.enter_context(real_issuer()), tmp_path_factory.mktemp("office")
        (folder / "token").write_text("unused")
        tools = TOOLS.format(issuer=issuer, url=api.url)
        office = stack.enter_context(Deployment(folder, migrated_database(), tools))
        office.start()
        office.replicas.insert(0, named := Replica(office))
        office.configure(tools, public_url=named.url)
        office.callback(named.spawn().close)
        named.wait_until_ready()
        office.operator.post("/v1/callers", name="john", issuer="staff", subject="johndoe")
        office.operator.post("/v1/grants", caller="john", action="*")
        office.issuer = issuer
        yield office
        office.check_logs()


def respond(seen):
    result = {"content": [{"type": "text", "text": "paid"}], "resultType": "complete"}
    asked = json.loads(seen.body)
    if asked["method"] == "tools/list":
        result = {"tools": [], "resultType": "complete", "cacheScope": "private", "ttlMs": 0}
    return Say(200, {"jsonrpc": "2.0", "id": asked["id"], "result": result})


@asynchronous
async def test_the_official_client_signs_in_from_the_401_and_calls_a_tool(office, ledger):
    url, visits = f"{office.replicas[0].url}/mcp/shop", []

    async def browse(address):
        visit = asyncio.to_thread(_http.get, address, follow_redirects=True)
        visits.append(asyncio.create_task(visit))

    # This issuer registers no clients. The SDK uses the id only if the gateway names that issuer.
    settings = ServerSettings(client=RegisteredClient(issuer=office.issuer, client_id="desk"))
    auth = BrowserAuth("test", server_settings={url: settings}, open_url=browse)
    ledger.answers(respond)
    async with httpx2.AsyncClient(auth=auth, trust_env=False, timeout=60) as http:
        transport = streamable_http_client(url, http_client=http)
        async with Client(transport, mode="2026-07-28") as client:
            result = await client.call_tool("pay", {}, meta=keyed("k"))
    assert (result.content[0].text, verdict(result)) == ("paid", ("succeeded", False))
    (visit,) = await asyncio.gather(*visits)
    (asked,) = [each.url for each in visit.history if each.url.path == "/authorize"]
    assert (asked.params["resource"], asked.params["scope"]) == (url, "tools")
    calls = [each for each in ledger.effects if b"tools/call" in each.body]
    assert [each.headers["authorization"] for each in calls] == [None]
    assert office.operator.get("/v1/effects")["effects"][0]["caller"] == "john"


def test_the_challenge_leads_to_metadata_that_names_only_issuers_to_sign_in_at(office):
    for replica, gateway in zip(office.replicas, (None, "http://gw.example:81"), strict=True):
        gateway, host = gateway or replica.url, {"Host": "gw.example:81"}
        challenge = _http.post(f"{replica.url}/mcp/bank/", headers=host).headers["www-authenticate"]
        metadata = f"{WELL_KNOWN}/mcp/bank"
        assert challenge == f'Bearer resource_metadata="{gateway}{metadata}", scope="tools"'
        found = _http.get(replica.url + metadata, headers=host | {"Origin": "https://any.example"})
        assert found.headers["access-control-allow-origin"] == "*"
        assert found.json() == {
            "resource": f"{gateway}/mcp/bank",
            "authorization_servers": [office.issuer],
            "bearer_methods_supported": ["header"],
            "scopes_supported": ["tools"],
        }
    quoting = _http.post(f"{replica.url}/mcp/bank", headers={"Host": 'a", b="'})
    assert f'="{replica.url}{WELL_KNOWN}/' in quoting.headers["www-authenticate"]
    assert _http.get(replica.url + WELL_KNOWN).status_code == 404


def test_a_token_for_one_server_opens_nothing_else_and_no_host_header_makes_an_audience(office):
    def is_accepted(resource, url):
        form = {"grant_type": "password", "username": "johndoe", "resource": resource}
        token = _http.post(f"{office.issuer}/token", data=form).json()["access_token"]
        headers = {"Authorization": f"Bearer {token}"}
        _http.get(resource if "//" in resource else url, headers=headers)  # it may be remembered
        return _http.get(url, headers=headers).status_code != 401

    named, unnamed = (replica.url for replica in office.replicas)
    shop = f"{named}/mcp/shop"
    assert is_accepted(shop, shop) and is_accepted("effect-gateway", shop)
    for other in ("/mcp/bank", "/v1/effects", "/tools/shop/a"):
        assert not is_accepted(shop, named + other)
    assert not is_accepted(f"{unnamed}/mcp/shop", f"{unnamed}/mcp/shop")
