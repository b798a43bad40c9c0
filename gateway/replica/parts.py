"""Parts that hold connections or processes. A reload keeps each one whose settings are the same."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel

from gateway.config.profiles import Chosen

log = logging.getLogger(__name__)


class _Closable(Protocol):
    async def close(self) -> None: ...


Part = TypeVar("Part", bound=_Closable)


@dataclass(eq=False)
class _Open:
    name: str
    settings: object
    part: Any
    holders: int = 0


class OpenParts:
    """Those of one process. Each is closed when the last configuration has let go of it."""

    def __init__(self) -> None:
        self._open: list[_Open] = []
        self._closing: set[asyncio.Task[None]] = set()

    def hold(self, name: str, settings: object, make: Callable[[], _Closable]) -> _Open:
        settings = _comparable(settings)
        found = next((e for e in self._open if (e.name, e.settings) == (name, settings)), None)
        if found is None:
            self._open.append(found := _Open(name, settings, make()))
        found.holders += 1
        return found

    def let_go(self, held: _Open) -> None:
        held.holders -= 1
        if not held.holders:
            self._open.remove(held)
            self._closing.add(closing := asyncio.create_task(_close(held)))
            closing.add_done_callback(self._closing.discard)

    async def until_closed(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing)


class HeldParts:
    """Those of one configuration."""

    def __init__(self, of_process: OpenParts) -> None:
        self._of_process = of_process
        self._held: dict[_Open, Callable[[], bool]] = {}

    def __len__(self) -> int:
        return len(self._held)

    def keep(
        self, name: str, settings: object, make: Callable[[], Part], in_use: Callable[[], bool]
    ) -> Part:
        """`settings` is all that `make` reads. `in_use` is asked once a reload has replaced us."""
        held = self._of_process.hold(name, settings, make)
        self._held[held] = in_use
        part: Part = held.part
        return part

    def let_go(self, also_in_use: bool = False) -> None:
        for held, in_use in list(self._held.items()):
            if also_in_use or not in_use():
                del self._held[held]
                self._of_process.let_go(held)


async def _close(held: _Open) -> None:
    try:
        await held.part.close()
    except Exception:
        log.exception("%s could not be closed", held.name)


def _comparable(value: object) -> object:
    """Stricter than ==: the order of operations counts, and so does what a named file holds."""
    if isinstance(value, BaseModel):
        given = [getattr(value, name) for name in type(value).model_fields]
        return type(value), _comparable([*given, value.__pydantic_private__])
    if isinstance(value, Chosen):
        return _comparable(value.profile)
    if isinstance(value, Mapping):
        return _comparable(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, Path):
        with suppress(OSError):
            if value.is_file():
                return value, hashlib.sha256(value.read_bytes()).digest()
    return value
