"""What the frameworks' adapters share: a key context around a function, and its errors in words."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from effect_client.errors import EffectError, behind
from effect_client.keys import Part, keyed

Function = TypeVar("Function", bound=Callable[..., Any])
Kind = TypeVar("Kind")


def guard(
    function: Function,
    step: Callable[[list[Any]], Iterable[Part]],
    report: Callable[[EffectError], Any],
) -> Function:
    """`step` names the step, given the call's arguments. `report` returns or raises for it."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("A generator runs after its call has returned, so it cannot be guarded.")

    def recover(error: Exception) -> Any:
        if (found := behind(error)) is None:
            raise error
        return report(found)

    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        with keyed(*step([*args, *kwargs.values()])):
            try:
                return function(*args, **kwargs)
            except Exception as error:
                return recover(error)

    @functools.wraps(function)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with keyed(*step([*args, *kwargs.values()])):
            try:
                return await function(*args, **kwargs)
            except Exception as error:
                return recover(error)

    return cast(Function, awaited if inspect.iscoroutinefunction(function) else plain)


def argument(kind: type[Kind], arguments: list[Any]) -> Kind | None:
    return next((each for each in arguments if isinstance(each, kind)), None)
