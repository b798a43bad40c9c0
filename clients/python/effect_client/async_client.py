"""The client for asyncio."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Concatenate, ParamSpec, Self, Unpack, overload

import httpx

from effect_client._calls import calls, lookups, undos
from effect_client._calls.calls import CallOptions
from effect_client._calls.lookups import Key, Record
from effect_client._calls.plans import Result
from effect_client._calls.receipt_reader import ReceiptReader
from effect_client._calls.retries import DEADLINE_SECONDS, TRY_SECONDS, Gateways
from effect_client._calls.undos import Source
from effect_client._driver import AsyncDriver, Token
from effect_client._runs import attempts, durable, steps
from effect_client._runs.run import AsyncRun
from effect_client.errors import EffectError
from effect_client.keys import Part
from effect_client.messages import Answer
from effect_client.receipts import Receipt
from effect_client.records import Effect, Recall, Reconciliation

Params = ParamSpec("Params")


class AsyncClient:
    """`Client`, awaited. Cancelling a task does not cancel its effect."""

    def __init__(
        self,
        url: str | Sequence[str],
        token: Token,
        *,
        deadline_seconds: float = DEADLINE_SECONDS,
        try_seconds: float = TRY_SECONDS,
        wait_for_approval: bool | None = None,
        http: httpx.AsyncClient | None = None,
    ) -> None:
        self._gateways = Gateways(url, try_seconds, deadline_seconds, wait_for_approval)
        self.driver = AsyncDriver(self._gateways, token, http)  # for this package's hooks only
        self._durable: dict[str, durable.Function] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self.driver.aclose()

    async def call(
        self, tool: str, method: str, path: str, **options: Unpack[CallOptions]
    ) -> Answer:
        _, plan = steps.start_call(self._gateways, tool, method, path, options)
        return await self.driver.run(plan)

    async def wait(self, error: EffectError, deadline_seconds: float = math.inf) -> Answer:
        return await self.driver.run(calls.resume(self._gateways, error, deadline_seconds))

    def run(self, run_id: Part, *, wait_seconds: float = math.inf) -> AsyncRun:
        return AsyncRun(self.driver, run_id, attempts.claim(self._gateways, run_id, wait_seconds))

    @overload
    def durable(
        self,
        function: Callable[Concatenate[AsyncRun, Params], Awaitable[Result]],
        *,
        undo_on_failure: bool = False,
    ) -> Callable[Concatenate[Part, Params], Coroutine[Any, Any, Result]]: ...

    @overload
    def durable(
        self, *, undo_on_failure: bool = False
    ) -> Callable[
        [Callable[Concatenate[AsyncRun, Params], Awaitable[Result]]],
        Callable[Concatenate[Part, Params], Coroutine[Any, Any, Result]],
    ]: ...

    def durable(self, function: Any = None, *, undo_on_failure: bool = False) -> Any:
        if function is None:
            return partial(self.durable, undo_on_failure=undo_on_failure)
        return durable.wrap_async(self.driver, self._durable, function, undo_on_failure)

    async def work(self, *, concurrency: int = 4) -> None:
        """It goes on until it is cancelled, and then hands its runs back."""
        await durable.work_async(self.driver, self._durable, concurrency)

    async def effect(self, effect_id: str) -> Effect:
        return await self.driver.run(lookups.by_id(self._gateways, effect_id))

    async def lookup(
        self, tool: str, key: Key, *, operation: str | None = None, caller: str | None = None
    ) -> Effect | None:
        return await self.driver.run(lookups.by_key(self._gateways, tool, key, operation, caller))

    async def cancel(
        self, tool: str, key: Key, *, operation: str | None = None, reason: str | None = None
    ) -> Effect:
        return await self.driver.run(lookups.cancel(self._gateways, tool, key, operation, reason))

    async def undo(self, effect_id: str, *, reason: str | None = None) -> Effect:
        return await self.driver.run(undos.of_effect(self._gateways, effect_id, reason))

    async def plan_recall(self, **source: Unpack[Source]) -> Recall:
        return await self.driver.run(undos.plan_recall(self._gateways, source))

    async def start_recall(self, *, reason: str | None = None, **source: Unpack[Source]) -> Recall:
        return await self.driver.run(undos.start_recall(self._gateways, source, reason))

    async def follow_recall(
        self, recall: Recall | str, deadline_seconds: float = math.inf
    ) -> Recall:
        return await self.driver.run(undos.follow(self._gateways, recall, deadline_seconds))

    async def reconcile(
        self,
        record: Record,
        *,
        tools: Sequence[str] = (),
        since: datetime | str | None = None,
        until: datetime | str | None = None,
    ) -> Reconciliation:
        return await self.driver.run(lookups.reconcile(self._gateways, record, tools, since, until))

    async def receipts(
        self,
        after: str | int | None = None,
        *,
        verifier_key: str | Sequence[str] | None = None,
        follow: bool = False,
        whole: bool = False,
        **filters: Any,
    ) -> AsyncIterator[Receipt]:
        reader = ReceiptReader(self._gateways, after, verifier_key, follow, whole, filters)
        while reader.more or follow:
            for receipt in await self.driver.run(reader.page()):
                yield receipt
