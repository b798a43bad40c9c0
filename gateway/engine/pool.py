"""A limited amount of something, such as bytes of memory, that callers share."""

import asyncio
import time
from collections import deque


class Pool:
    """A caller may hold `share` times what it leaves free: with 3, three quarters at most."""

    def __init__(self, limit: int, share: int = 3) -> None:
        self.free, self._share = limit, share
        self._held: dict[str, int] = {}

    def holds(self, caller: str) -> bool:
        return caller in self._held

    def take(self, caller: str, size: int, own: int | None = 0) -> bool:
        """A caller's only request may take all there is, if `own` says what it already has."""
        held, left = self._held.get(caller, 0), self.free - size
        if left < 0 or (held != own and held + size > self._share * left):
            return False
        self._held[caller], self.free = held + size, left
        return True

    def give_back(self, caller: str, size: int) -> None:
        self.free += size
        if held := self._held.pop(caller, 0) - size:
            self._held[caller] = held


class BytePool:
    """Bytes that a request can be refused, or can wait for. A caller may hold half at most.

    One request at a time is exempt from the limit. Otherwise those that hold some and wait for
    more could wait for each other for ever, and one that is larger than the limit would never fit.
    """

    def __init__(self, limit: int, all_for_one: bool = True) -> None:
        self._pool, self._all_for_one = Pool(limit, share=1), all_for_one
        self._exempt: Holding | None = None
        self._waiting: dict[str, deque[tuple[Holding, int, asyncio.Future[None]]]] = {}
        self._stalled_seconds = 0.0
        self._stalled_since: float | None = None

    @property
    def stalled_seconds(self) -> float:
        """A clock that runs only while something waits."""
        since = self._stalled_since
        return self._stalled_seconds + (0 if since is None else time.monotonic() - since)

    def is_in_the_way(self, holding: "Holding") -> bool:
        """Other callers need only the exempt place to get on."""
        return holding.caller in self._waiting or (holding is self._exempt and bool(self._waiting))

    def take(self, holding: "Holding", size: int) -> bool:
        if holding.caller in self._waiting and holding is not self._exempt:
            return False
        return self._grant(holding, size) or (
            not self._pool.holds(holding.caller) and self._make_exempt(holding, size)
        )

    async def wait_for(self, holding: "Holding", size: int) -> None:
        if self.take(holding, size):
            return
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        queue = self._waiting.setdefault(holding.caller, deque())
        # What has begun goes first, since it frees its bytes only once it is whole.
        (queue.appendleft if holding.size else queue.append)((holding, size, granted))
        self._wake()
        try:
            await granted
        except asyncio.CancelledError:
            self._wake()
            raise

    def give_back(self, holding: "Holding", size: int) -> None:
        holding.size -= size
        if holding is not self._exempt:
            self._pool.give_back(holding.caller, size)
        elif not holding.size:
            self._exempt = None
        self._wake()

    def _grant(self, holding: "Holding", size: int) -> bool:
        own = holding.size if self._all_for_one else None
        if holding is not self._exempt and not self._pool.take(holding.caller, size, own):
            return False
        holding.size += size
        return True

    def _make_exempt(self, holding: "Holding", size: int) -> bool:
        if self._exempt is not None:
            return False
        self._pool.give_back(holding.caller, holding.size)
        self._exempt = holding
        holding.size += size
        return True

    def _wake(self) -> None:
        for caller, queue in list(self._waiting.items()):
            length = len(queue)
            while queue:
                holding, size, granted = queue[0]
                if not granted.done():
                    if not (self._grant(holding, size) or self._make_exempt(holding, size)):
                        break
                    granted.set_result(None)
                queue.popleft()
            if len(queue) < length:  # so the other callers come first next time
                del self._waiting[caller]
                if queue:
                    self._waiting[caller] = queue
        self._stalled_seconds = self.stalled_seconds
        self._stalled_since = time.monotonic() if self._waiting else None


class Holding:
    """What one request has of a pool."""

    __slots__ = ("caller", "size")

    def __init__(self, caller: str) -> None:
        self.caller, self.size = caller, 0
