"""Most tests here run twice: on `Client`, and on `AsyncClient` behind the same face."""

import asyncio
import inspect
from contextlib import ExitStack

import httpx
import pytest

from effect_client import AsyncClient, Client
from tests.support.ports import ReservedPort
from tests.support.relay import Relay


class Blocking:
    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        def run(*arguments, **options):
            result = getattr(self._client, name)(*arguments, **options)
            return self._each(result) if inspect.isasyncgen(result) else self._finish(result)

        return run

    def _finish(self, awaitable):
        return self._runner.get_loop().run_until_complete(awaitable)

    def _each(self, results):
        while (result := self._finish(anext(results, None))) is not None:
            yield result


@pytest.fixture(params=["sync", "async"])
def connect(request, gateway, agent, ledger):
    """Make a client of `agent`, whose calls are written into this test's ledger."""
    with ExitStack() as stack:

        def make(url=gateway.replicas[0].url, token=agent.token, **options):
            settings = {"headers": {"X-Test": ledger.name}, "verify": False}
            if request.param == "sync":
                http = stack.enter_context(httpx.Client(**settings))
                return Client(url, token, http=http, **options)
            runner, http = stack.enter_context(asyncio.Runner()), httpx.AsyncClient(**settings)
            stack.callback(lambda: runner.run(http.aclose()))
            return Blocking(AsyncClient(url, token, http=http, **options), runner)

        yield make


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def relay(gateway):
    with Relay(gateway.replicas[0].port) as relay:
        relay.url = f"http://127.0.0.1:{relay.port}"
        yield relay


@pytest.fixture
def nobody():
    """An address that refuses connections."""
    port = ReservedPort()
    yield f"http://127.0.0.1:{port.number}"
    port.close()
