"""Bounds on requests in the process, in all and for each tool. Past them nothing is queued."""

from collections import Counter
from typing import Self

from gateway.config.settings import Config
from gateway.model.problems import Code, Problem


class Capacity:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.total = 0
        self.requests: Counter[str] = Counter()
        self.buffered: Counter[str] = Counter()

    def room(self, tool: str) -> "Room":
        return Room(self, tool)


class Room:
    """One request's share, held for the length of a `with` block."""

    __slots__ = ("_bytes", "_capacity", "_tool")

    def __init__(self, capacity: Capacity, tool: str) -> None:
        self._capacity, self._tool, self._bytes = capacity, tool, 0

    def __enter__(self) -> Self:
        capacity = self._capacity
        if capacity.requests[self._tool] >= capacity.config.tools[self._tool].max_requests:
            raise _overloaded(f"The tool {self._tool} has too many calls waiting")
        if capacity.total >= capacity.config.limits.max_requests:
            raise _overloaded("The gateway has too many calls waiting")
        capacity.total += 1
        capacity.requests[self._tool] += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._capacity.total -= 1
        self._capacity.requests[self._tool] -= 1
        self._capacity.buffered[self._tool] -= self._bytes

    def hold(self, size: int) -> None:
        """Account for bytes in memory. A lone request always fits."""
        capacity = self._capacity
        others = capacity.buffered[self._tool] - self._bytes
        limit = capacity.config.tools[self._tool].max_buffered_bytes
        if others and others + self._bytes + size > limit:
            raise _overloaded(f"The tool {self._tool} has too much data waiting")
        capacity.buffered[self._tool] += size
        self._bytes += size


def _overloaded(cause: str) -> Problem:
    return Problem(Code.UNAVAILABLE, f"{cause}. Retry shortly with the same key.")
