"""Durable functions: runs with a recorded input and result, which any worker can finish."""

import asyncio
import functools
import inspect
import json
import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from effect_client._calls.plans import Plan
from effect_client._driver import AsyncDriver, Driver
from effect_client._runs import attempts
from effect_client._runs.attempts import Attempt
from effect_client._runs.run import AsyncRun, Run
from effect_client.errors import EffectError, ResultUnavailable, RunFailed
from effect_client.keys import Part

log = logging.getLogger("effect_client")

Function = Callable[..., Any]

_POLL_SECONDS = 0.5


def wrap(
    driver: Driver, functions: dict[str, Function], function: Function, undo_on_failure: bool
) -> Function:
    """Add `function` to a client's `functions`, and return what its callers call."""
    _register(functions, function, is_async=False)

    @functools.wraps(function)
    def call(run_id: Part, /, *args: Any, **kwargs: Any) -> Any:
        task = _task(function, args, kwargs, undo_on_failure)
        claiming = attempts.claim(driver.gateways, run_id, math.inf, **task)
        return _execute(driver, driver.run(claiming), function)

    return call


def wrap_async(
    driver: AsyncDriver, functions: dict[str, Function], function: Function, undo_on_failure: bool
) -> Function:
    _register(functions, function, is_async=True)

    @functools.wraps(function)
    async def call(run_id: Part, /, *args: Any, **kwargs: Any) -> Any:
        task = _task(function, args, kwargs, undo_on_failure)
        claiming = attempts.claim(driver.gateways, run_id, math.inf, **task)
        return await _execute_async(driver, await driver.run(claiming), function)

    return call


def work(
    driver: Driver, functions: Mapping[str, Function], concurrency: int, stop: threading.Event
) -> None:
    _check_work(functions, concurrency)
    slots, worker_id = threading.Semaphore(concurrency), attempts.new_worker_id()

    def finish(attempt: Attempt) -> None:
        try:
            with _logged(attempt):
                _execute(driver, attempt, functions[attempt.claimed["function"]])
        finally:
            slots.release()

    with ThreadPoolExecutor(concurrency, "run") as threads:
        while not stop.is_set():
            if not slots.acquire(timeout=_POLL_SECONDS):
                continue
            if attempt := driver.run(attempts.pick_up(driver.gateways, worker_id, list(functions))):
                threads.submit(finish, attempt)
                worker_id = attempts.new_worker_id()
            else:
                slots.release()
                stop.wait(_POLL_SECONDS)


async def work_async(
    driver: AsyncDriver, functions: Mapping[str, Function], concurrency: int
) -> None:
    _check_work(functions, concurrency)
    worker_id = attempts.new_worker_id()
    tasks: set[asyncio.Task[None]] = set()

    async def finish(attempt: Attempt) -> None:
        with _logged(attempt):
            await _execute_async(driver, attempt, functions[attempt.claimed["function"]])

    try:
        while True:
            if len(tasks := {task for task in tasks if not task.done()}) >= concurrency:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            elif attempt := await driver.run(
                attempts.pick_up(driver.gateways, worker_id, list(functions))
            ):
                tasks.add(asyncio.create_task(finish(attempt)))
                worker_id = attempts.new_worker_id()
            else:
                await asyncio.sleep(_POLL_SECONDS)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _execute(driver: Driver, attempt: Attempt, function: Function) -> Any:
    with Run(driver, attempt.journal.id, _already_claimed(attempt)) as run:
        if not run.replaying:
            attempt.result = _as_result(_apply(function, run, attempt))
    return _result(run, attempt)


async def _execute_async(driver: AsyncDriver, attempt: Attempt, function: Function) -> Any:
    async with AsyncRun(driver, attempt.journal.id, _already_claimed(attempt)) as run:
        if not run.replaying:
            attempt.result = _as_result(await _apply(function, run, attempt))
    return _result(run, attempt)


def _apply(function: Function, run: Run | AsyncRun, attempt: Attempt) -> Any:
    """Every attempt, the first too, gets the input as it was recorded."""
    signature, recorded = inspect.signature(function), json.loads(attempt.claimed["input"])
    first, *names = signature.parameters
    if unknown := recorded.keys() - names:
        raise TypeError(f"{function.__name__}() no longer takes {', '.join(sorted(unknown))}.")
    bound = signature.bind_partial()
    bound.arguments.update({first: run, **recorded})
    return function(*bound.args, **bound.kwargs)


def _task(
    function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], undo_on_failure: bool
) -> dict[str, Any]:
    # By name, so that it does not count whether an argument was given by position.
    _, *given = inspect.signature(function).bind(None, *args, **kwargs).arguments.items()
    try:
        task = {"function": function.__name__, "input": json.dumps(dict(given), allow_nan=False)}
    except (TypeError, ValueError) as error:
        raise TypeError(f"The arguments of a durable function must be JSON: {error}.") from None
    # An older gateway refuses a field that it does not know.
    return {**task, "undo_on_failure": True} if undo_on_failure else task


def _as_result(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RunFailed(f"The result of a durable function must be JSON: {error}.") from None


def _result(run: Run | AsyncRun, attempt: Attempt) -> Any:
    if attempt.undone is not None:
        raise attempt.undone  # as every later call will: what the function returned is not kept
    recorded = attempt.claimed["result"] if run.replaying else attempt.result
    if recorded is None:
        error = ResultUnavailable(f"The run {run.id!r} is finished, and has no recorded result.")
        error.effect_id, error.state, error.happened = run.effect_id, "succeeded", True
        raise error
    return json.loads(recorded)


def _register(known: dict[str, Function], function: Function, is_async: bool) -> None:
    if inspect.iscoroutinefunction(function) != is_async:
        raise TypeError("An async function needs an AsyncClient, and a plain one a Client.")
    first = next(iter(inspect.signature(function).parameters.values()), None)
    if first is None or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        raise TypeError("A durable function takes the run as its first parameter.")
    other = known.get(function.__name__, function)
    if (other.__module__, other.__qualname__) != (function.__module__, function.__qualname__):
        raise ValueError(f"Another durable function is named {function.__name__}. Rename one.")
    known[function.__name__] = function


def _check_work(functions: Mapping[str, Function], concurrency: int) -> None:
    if not functions:
        raise ValueError("This client has no durable function. Decorate one with client.durable.")
    if concurrency < 1:
        raise ValueError("concurrency must be at least 1.")


def _already_claimed(attempt: Attempt) -> Plan[Attempt]:
    yield from ()
    return attempt


@contextmanager
def _logged(attempt: Attempt) -> Iterator[None]:
    run_id, number = attempt.claimed["id"], attempt.claimed["attempt"]
    log.info("picking up the run %r, in attempt %d", run_id, number)
    try:
        yield
    except EffectError as error:
        log.warning("attempt %d of the run %r ended: %s", number, run_id, error)
    except Exception:
        log.exception("attempt %d of the run %r failed", number, run_id)
