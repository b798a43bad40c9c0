"""A session's id, as a client holds it: signed, so that any replica knows whose it is."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import jwt
import msgspec

from gateway.engine.attach import Watcher
from gateway.model.mcp import Peer, Session
from gateway.model.problems import Code, Problem
from gateway.model.states import State
from gateway.store import authority, search
from gateway.store.database import Database, StoreError
from gateway.tools.mcp.carrier import McpCarrier

_ALGORITHM = "HS256"
# Past this a session is left for its server to expire.
_MAX_ENDING = 1024


class Sessions:
    def __init__(self, database: Database, watcher: Watcher) -> None:
        self._database, self._watcher = database, watcher
        self._secret: bytes | None = None
        self._ending: set[asyncio.Task[None]] = set()

    async def issue(self, caller: str, tool: str, session: Session) -> str:
        claims = {"sub": caller, "aud": tool, "session": msgspec.to_builtins(session)}
        return jwt.encode(claims, await self._key(), _ALGORITHM)

    async def read(self, caller: str, tool: str, token: str) -> Session:
        try:
            claims = jwt.decode(
                token, await self._key(), [_ALGORITHM], audience=tool, subject=caller
            )
        except jwt.PyJWTError:
            raise Problem(Code.NOT_FOUND, "This caller has no such session. Initialize.") from None
        return msgspec.convert(claims["session"], Session)

    async def end(self, carrier: McpCarrier, tool: str, peer: Peer) -> int:
        """The server's status. It would stop the session's tools halfway, so those end first."""
        async with self._database.transaction() as tx:
            where = search.Filter(peer.caller, tool, State.RUNNING)
            running = await search.find_effects(tx, where, _MAX_ENDING)
        seconds = carrier.tool.terms[None].timeout_seconds

        async def end_now() -> int:
            async with carrier.reaching(seconds):
                return (await carrier.link.end(peer)).status

        async def end_later() -> None:
            for effect in running:
                while effect.state is State.RUNNING:
                    await self._watcher.wait(effect, effect.terms.timeout_seconds)
                    async with self._database.transaction() as tx:
                        (effect,) = await search.by_ids(tx, [effect.id])
            await end_now()

        if not running:
            return await end_now()
        if len(self._ending) < _MAX_ENDING:
            task = asyncio.create_task(_quietly(end_later))
            self._ending.add(task)
            task.add_done_callback(self._ending.discard)
        return 200

    async def close(self) -> None:
        for task in self._ending:
            task.cancel()
        await asyncio.gather(*self._ending, return_exceptions=True)

    async def _key(self) -> bytes:
        if self._secret is None:
            async with self._database.transaction() as tx:
                self._secret = await authority.session_secret(tx)
        return self._secret


async def _quietly(work: Callable[[], Awaitable[None]]) -> None:
    with suppress(Problem, StoreError):
        await work()
