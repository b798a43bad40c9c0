"""Bounds on requests in the process, in all and for each tool. Past them nothing is queued."""

import asyncio
from collections import Counter
from typing import Self
from weakref import WeakValueDictionary

from gateway.config.settings import Config
from gateway.model.problems import Code, Problem

# Up to this size only `max_requests` bounds a request, so large ones cannot shut it out.
_SMALL_BYTES = 64 * 1024
# Until a request has arrived whole it takes only from its caller's share, so a slow or revoked
# caller cannot fill a tool's.
_MAX_ARRIVING = 1024
# One for each caller at most, so that its slow calls queue behind each other only.
_PARSED_AT_ONCE = 3


class Capacity:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.total = 0
        self.arriving: Counter[str] = Counter()
        self.requests: Counter[str] = Counter()
        self.buffered: Counter[str] = Counter()
        self.parsing = asyncio.Semaphore(_PARSED_AT_ONCE)
        self.turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def room(self, tool: str, caller: str) -> "Room":
        return Room(self, tool, caller)


class Room:
    """One request's share, held for the length of a `with` block."""

    __slots__ = ("_arrived", "_bytes", "_caller", "_capacity", "_parsing", "_tool")

    def __init__(self, capacity: Capacity, tool: str, caller: str) -> None:
        self._capacity, self._tool, self._caller = capacity, tool, caller
        self._bytes, self._arrived = 0, False
        self._parsing: list[asyncio.Lock | asyncio.Semaphore] = []

    def __enter__(self) -> Self:
        if self._capacity.arriving[self._caller] >= _MAX_ARRIVING:
            raise _overloaded("This caller has too many requests on their way")
        self._capacity.arriving[self._caller] += 1
        return self

    def __exit__(self, *exception: object) -> None:
        capacity = self._capacity
        self.end_parsing()
        capacity.buffered[self._tool] -= self._bytes
        if self._arrived:
            capacity.total -= 1
            capacity.requests[self._tool] -= 1
        else:
            capacity.arriving[self._caller] -= 1

    def arrive(self) -> None:
        capacity = self._capacity
        if capacity.requests[self._tool] >= capacity.config.tools[self._tool].max_requests:
            raise _overloaded(f"The tool {self._tool} has too many calls waiting")
        if capacity.total >= capacity.config.limits.max_requests:
            raise _overloaded("The gateway has too many calls waiting")
        self._arrived = True
        capacity.arriving[self._caller] -= 1
        capacity.total += 1
        capacity.requests[self._tool] += 1

    def hold(self, size: int) -> None:
        """Account for bytes in memory, or refuse them. A lone request always fits."""
        capacity, own = self._capacity, self._bytes + size
        others = capacity.buffered[self._tool] - self._bytes
        limit = capacity.config.tools[self._tool].max_buffered_bytes
        if own > min(_SMALL_BYTES, limit // 2) and others and others + own > limit:
            raise _overloaded(f"The tool {self._tool} has too much data waiting")
        self.count(size)

    def count(self, size: int) -> None:
        """Account for bytes that it is too late to refuse."""
        self._capacity.buffered[self._tool] += size
        self._bytes += size

    async def begin_parsing(self) -> None:
        """Few large bodies exist in their parsed form at once: from here until their admission."""
        turn = self._capacity.turns.setdefault(self._caller, asyncio.Lock())
        for place in (turn, self._capacity.parsing):
            await place.acquire()
            self._parsing.append(place)

    def end_parsing(self) -> None:
        while self._parsing:
            self._parsing.pop().release()


def _overloaded(cause: str) -> Problem:
    return Problem(Code.UNAVAILABLE, f"{cause}. Retry shortly with the same key.")
