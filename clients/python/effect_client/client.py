"""The client for ordinary code."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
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
from effect_client._driver import Driver, Token
from effect_client._runs import attempts, durable, steps
from effect_client._runs.run import Run
from effect_client.errors import EffectError
from effect_client.keys import Part
from effect_client.messages import Answer
from effect_client.receipts import Receipt
from effect_client.records import Effect, Recall, Reconciliation

Params = ParamSpec("Params")


class Client:
    """One caller of one gateway. Threads may share it.

    `url` is one address or several. `token` may be a function, which is asked before each try.
    `wait_for_approval` is by default true, except in a model's tool or a guarded step.
    Pass `http` for your own TLS or proxy settings; it stays yours to close.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        token: Token,
        *,
        deadline_seconds: float = DEADLINE_SECONDS,
        try_seconds: float = TRY_SECONDS,
        wait_for_approval: bool | None = None,
        http: httpx.Client | None = None,
    ) -> None:
        self._gateways = Gateways(url, try_seconds, deadline_seconds, wait_for_approval)
        self.driver = Driver(self._gateways, token, http)  # for this package's hooks only
        self._durable: dict[str, durable.Function] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.driver.close()

    def call(self, tool: str, method: str, path: str, **options: Unpack[CallOptions]) -> Answer:
        """The tool's answer, asked for under one key until the deadline. Raises `EffectError`."""
        _, plan = steps.start_call(self._gateways, tool, method, path, options)
        return self.driver.run(plan)

    def wait(self, error: EffectError, deadline_seconds: float = math.inf) -> Answer:
        """Go on with the call that raised `error`, under its key, until it has an outcome.

        An effect that proves not to have happened is then authorized afresh and carried out.
        """
        return self.driver.run(calls.resume(self._gateways, error, deadline_seconds))

    def run(self, run_id: Part, *, wait_seconds: float = math.inf) -> Run:
        """A block whose calls are recorded, so that entering it again resumes it.

        Entering waits while another worker holds the run, and after `wait_seconds` raises
        `InProgress`.
        """
        return Run(self.driver, run_id, attempts.claim(self._gateways, run_id, wait_seconds))

    @overload
    def durable(
        self, function: Callable[Concatenate[Run, Params], Result], *, undo_on_failure: bool = False
    ) -> Callable[Concatenate[Part, Params], Result]: ...

    @overload
    def durable(
        self, *, undo_on_failure: bool = False
    ) -> Callable[
        [Callable[Concatenate[Run, Params], Result]], Callable[Concatenate[Part, Params], Result]
    ]: ...

    def durable(self, function: Any = None, *, undo_on_failure: bool = False) -> Any:
        """Make a function a run. It is called with a run's id, and is given the `Run` for that.

        With `undo_on_failure`, the gateway undoes the run's steps once it has failed for good.
        """
        if function is None:
            return partial(self.durable, undo_on_failure=undo_on_failure)
        return durable.wrap(self.driver, self._durable, function, undo_on_failure)

    def work(self, *, concurrency: int = 4, stop: threading.Event | None = None) -> None:
        """Finish this caller's unfinished runs of our durable functions, until `stop` is set."""
        durable.work(self.driver, self._durable, concurrency, stop or threading.Event())

    def effect(self, effect_id: str) -> Effect:
        """An effect, with its receipts among its `fields`."""
        return self.driver.run(lookups.by_id(self._gateways, effect_id))

    def lookup(
        self, tool: str, key: Key, *, operation: str | None = None, caller: str | None = None
    ) -> Effect | None:
        """The effect under a key. None does not rule out a request on its way; `cancel` does."""
        return self.driver.run(lookups.by_key(self._gateways, tool, key, operation, caller))

    def cancel(
        self, tool: str, key: Key, *, operation: str | None = None, reason: str | None = None
    ) -> Effect:
        """Say what happened under a key or, if nothing did, make sure that nothing ever will."""
        return self.driver.run(lookups.cancel(self._gateways, tool, key, operation, reason))

    def undo(self, effect_id: str, *, reason: str | None = None) -> Effect:
        """Take an effect back, once, and return its undo. An error's `happened` is about that."""
        return self.driver.run(undos.of_effect(self._gateways, effect_id, reason))

    def plan_recall(self, **source: Unpack[Source]) -> Recall:
        """What a recall would undo, and what not. Nothing changes."""
        return self.driver.run(undos.plan_recall(self._gateways, source))

    def start_recall(self, *, reason: str | None = None, **source: Unpack[Source]) -> Recall:
        """Stop the source for good, and begin to undo its effects. The same call resumes that."""
        return self.driver.run(undos.start_recall(self._gateways, source, reason))

    def follow_recall(self, recall: Recall | str, deadline_seconds: float = math.inf) -> Recall:
        """Wait for a recall's end. Raises `UndoIncomplete` unless all is undone that can be."""
        return self.driver.run(undos.follow(self._gateways, recall, deadline_seconds))

    def reconcile(
        self,
        record: Record,
        *,
        tools: Sequence[str] = (),
        since: datetime | str | None = None,
        until: datetime | str | None = None,
    ) -> Reconciliation:
        """Compare your own record with what happened. A row names a key, or a runtime's step."""
        return self.driver.run(lookups.reconcile(self._gateways, record, tools, since, until))

    def receipts(
        self,
        after: str | int | None = None,
        *,
        verifier_key: str | Sequence[str] | None = None,
        follow: bool = False,
        whole: bool = False,
        **filters: Any,
    ) -> Iterator[Receipt]:
        """Receipts in order. With `verifier_key` each is proved first, or `Invalid` is raised.

        `follow` waits for more at the end. `whole` refuses a gap, and is for auditors.
        """
        reader = ReceiptReader(self._gateways, after, verifier_key, follow, whole, filters)
        while reader.more or follow:
            yield from self.driver.run(reader.page())
