"""The transports of httpx and of httpx2, which differ only in their classes."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from effect_client.async_client import AsyncClient
from effect_client.client import Client
from effect_client.hooks.routes import Routed, Routes
from effect_client.messages import Answer


class _Hook:
    _response: ClassVar[Callable[..., Any]]
    _stream: ClassVar[Callable[..., Any]]

    def __init__(self, tools: Mapping[str, str]) -> None:
        self._routes = Routes(tools)

    def _route(self, request: Any, body: bytes) -> Routed:
        return self._routes.route(request.method, str(request.url), request.headers.raw, body)

    def _respond(self, answer: Answer) -> Any:
        kind = type(self)
        stream = kind._stream(answer.content)
        return kind._response(answer.status_code, headers=answer.headers.raw, stream=stream)


class Blocking(_Hook):
    def __init__(self, client: Client, tools: Mapping[str, str]) -> None:
        if not isinstance(client, Client):
            raise TypeError("Transport takes a Client. For an AsyncClient, use AsyncTransport.")
        super().__init__(tools)
        self._client = client

    def handle_request(self, request: Any) -> Any:
        routed = self._route(request, request.read())
        return self._respond(self._client.call(*routed.where, **routed.options))


class Awaiting(_Hook):
    def __init__(self, client: AsyncClient, tools: Mapping[str, str]) -> None:
        if not isinstance(client, AsyncClient):
            raise TypeError("AsyncTransport takes an AsyncClient. For a Client, use Transport.")
        super().__init__(tools)
        self._client = client

    async def handle_async_request(self, request: Any) -> Any:
        routed = self._route(request, await request.aread())
        return self._respond(await self._client.call(*routed.where, **routed.options))
