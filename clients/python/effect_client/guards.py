"""What the frameworks' adapters share: a key context around a function, and its errors in words."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from effect_client import verdicts
from effect_client.errors import EffectError, behind
from effect_client.keys import Part, keyed

log = logging.getLogger("effect_client")

Function = TypeVar("Function", bound=Callable[..., Any])
Kind = TypeVar("Kind")


@dataclass(slots=True)
class _Step:
    had_effect: bool = False
    result: Any = None


_steps: ContextVar[tuple[_Step, ...]] = ContextVar("effect_client.steps", default=())


def guard(
    function: Function,
    name: Callable[[list[Any]], Iterable[Part]],
    failure: Callable[[str, EffectError], Exception] | None = None,
) -> Function:
    """`name` names the step, given the call's arguments.

    An `EffectError` becomes words for a model. They are returned, or raised as `failure`.
    """
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("A generator runs after its call has returned, so it cannot be guarded.")

    @contextmanager
    def running(arguments: list[Any]) -> Iterator[_Step]:
        step = _Step()
        token = _steps.set((*_steps.get(), step))
        try:
            with keyed(*name(arguments)):
                yield step
        except Exception as raised:
            if (error := behind(raised)) is None:
                raise
            # "Not done" would invite a repeat of the step's earlier effects.
            partly = step.had_effect and error.happened is not None
            step.result = verdicts.PARTLY_DONE if partly else error.for_model()
            if failure is not None:
                raise failure(step.result, error) from raised
            log.warning("%s: %s", type(error).__name__, error)
        finally:
            _steps.reset(token)

    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        with running([*args, *kwargs.values()]) as step:
            step.result = function(*args, **kwargs)
        return step.result

    @functools.wraps(function)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with running([*args, *kwargs.values()]) as step:
            step.result = await function(*args, **kwargs)
        return step.result

    return cast(Function, awaited if inspect.iscoroutinefunction(function) else plain)


def note_success() -> None:
    for step in _steps.get():
        step.had_effect = True


def argument(kind: type[Kind], arguments: list[Any]) -> Kind | None:
    return next((each for each in arguments if isinstance(each, kind)), None)
