"""What the frameworks' adapters share: keys inside a function, and its errors as text."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from effect_client.errors import EffectError, unwrap
from effect_client.keys import Part, keyed
from effect_client.messages import Answer
from effect_client.protocol import model_text

log = logging.getLogger("effect_client")

Function = TypeVar("Function", bound=Callable[..., Any])
Kind = TypeVar("Kind")


@dataclass(slots=True)
class _GuardedCall:
    """One call of a guarded function, and how the tool calls inside it have ended."""

    had_effect: bool = False
    result: Any = None
    # By tool and key, the calls that may have happened. The function may have caught their errors.
    unresolved: dict[tuple[str, str | None], EffectError] = field(default_factory=dict)

    def for_model(self, error: EffectError | None) -> str | None:
        """For a function that ended with `error`, or with an exception of another kind."""
        if error is None or error.happened is False:
            error = next(iter(self.unresolved.values()), error)
        # "Not done" would invite a repeat of the function's earlier effects.
        if self.had_effect and (error is None or error.happened is not None):
            return model_text.PARTLY_DONE
        return None if error is None else error.for_model()


_running: ContextVar[tuple[_GuardedCall, ...]] = ContextVar("effect_client.guarded", default=())


def guard(
    function: Function,
    name: Callable[[list[Any]], Iterable[Part]],
    failure: Callable[[str, EffectError], Exception] | None = None,
    *,
    invites_retry: bool = False,
) -> Function:
    """`name` gives the parts for `keyed`, from the function's arguments.

    An `EffectError` becomes text for a model, which is returned, or raised as `failure`.
    `invites_retry` is for a framework that answers any exception by telling the model to try
    again: once the function may have had an effect, other exceptions become text too.
    """
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("A generator runs after its call has returned, so it cannot be guarded.")

    @contextmanager
    def guarding(arguments: list[Any]) -> Iterator[_GuardedCall]:
        guarded = _GuardedCall()
        token = _running.set((*_running.get(), guarded))
        try:
            with keyed(*name(arguments)):
                yield guarded
        except Exception as raised:
            error = unwrap(raised)
            guarded.result = text = guarded.for_model(error)
            if text is None or (error is None and not invites_retry):
                raise
            if error is None:
                log.exception("a tool failed after a call that may have had its effect")
            elif failure is not None:
                raise failure(text, error) from raised
            else:
                log.warning("%s: %s", type(error).__name__, error)
        finally:
            _running.reset(token)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with guarding([*args, *kwargs.values()]) as guarded:
            guarded.result = function(*args, **kwargs)
        return guarded.result

    @functools.wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with guarding([*args, *kwargs.values()]) as guarded:
            guarded.result = await function(*args, **kwargs)
        return guarded.result

    return cast(Function, call_async if inspect.iscoroutinefunction(function) else call)


def is_guarded() -> bool:
    return bool(_running.get())


def report(tool: str, key: str | None, outcome: Answer | EffectError) -> None:
    """Tell the guarded functions that are running how one of their calls ended."""
    for guarded in _running.get():
        if isinstance(outcome, Answer):
            guarded.had_effect |= outcome.state == "succeeded"
        elif outcome.happened is not False:
            guarded.unresolved[tool, key] = outcome
            continue
        if key is not None:  # calls with no key may be of different business keys
            guarded.unresolved.pop((tool, key), None)


def argument(kind: type[Kind], arguments: list[Any]) -> Kind | None:
    return next((each for each in arguments if isinstance(each, kind)), None)
