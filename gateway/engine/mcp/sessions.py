"""The ids that an MCP client holds: signed, so that any replica knows whose they are."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import jwt
import msgspec
from msgspec.structs import replace

from gateway.engine.carriers.mcp import McpCarrier
from gateway.engine.waiters import Waiters
from gateway.model import users
from gateway.model.jsonrpc import Message
from gateway.model.mcp import McpClient, McpSession
from gateway.model.problems import Code, Problem
from gateway.model.states import State
from gateway.store import authority, search
from gateway.store.postgres.database import Database
from gateway.store.postgres.errors import StoreError

_ALGORITHM = "HS256"
# Past this a session is left for its server to expire.
_MAX_ENDING = 1024


class Sessions:
    def __init__(self, database: Database, waiters: Waiters) -> None:
        self._database, self._waiters = database, waiters
        self._secret: bytes | None = None
        self._ending: set[asyncio.Task[None]] = set()

    async def issue(self, caller: str, tool: str, session: McpSession) -> str:
        claims = {"sub": caller, "aud": tool, "session": msgspec.to_builtins(session)}
        return jwt.encode(claims, await self._key(), _ALGORITHM)

    async def read(self, caller: str, tool: str, token: str) -> McpSession:
        if (claims := await self._claims(token, caller, tool)) is None:
            raise Problem(Code.NOT_FOUND, "This caller has no such session. Initialize.")
        return msgspec.convert(claims["session"], McpSession)

    async def sealer(self, caller: str, tool: str) -> Callable[[Message, float], Message]:
        """Puts into the id of a server's request the time until which it may be answered.

        A later answer would wake a tool whose attempt is over, and which may since have been run
        again, or revoked.
        """
        secret = await self._key()

        def seal(question: Message, until: float) -> Message:
            claims = {"sub": caller, "aud": f"{tool} question", "id": question.id, "until": until}
            return replace(question, id=jwt.encode(claims, secret, _ALGORITHM))

        return seal

    async def unseal(self, caller: str, tool: str, answer: Message) -> Message | None:
        """Under the server's own id. None where it is late, or answers nothing that was asked."""
        claims = await self._claims(str(answer.id), caller, f"{tool} question")
        return (
            replace(answer, id=claims["id"]) if claims and time.time() < claims["until"] else None
        )

    async def end(self, carrier: McpCarrier, tool: str, client: McpClient) -> int:
        """The server's status. It would stop the session's tools halfway, so those end first."""
        async with self._database.transaction() as tx:
            caller, user_id = users.parts(client.caller)
            where = search.Filter(caller, tool, State.RUNNING, user=user_id)
            running = await search.find_effects(tx, where, _MAX_ENDING)
        seconds = carrier.tool.terms[None].timeout_seconds

        async def end_now() -> int:
            async with carrier.reaching(seconds):
                return (await carrier.transport.end(client)).status

        async def end_later() -> None:
            for effect in running:
                while effect.state is State.RUNNING:
                    await self._waiters.wait(effect, effect.terms.timeout_seconds)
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

    async def _claims(self, token: str, caller: str, audience: str) -> dict[str, Any] | None:
        secret = await self._key()
        try:
            return jwt.decode(token, secret, [_ALGORITHM], audience=audience, subject=caller)
        except jwt.PyJWTError:
            return None

    async def _key(self) -> bytes:
        if self._secret is None:
            async with self._database.transaction() as tx:
                self._secret = await authority.session_secret(tx)
        return self._secret


async def _quietly(work: Callable[[], Awaitable[None]]) -> None:
    with suppress(Problem, StoreError):
        await work()
