"""Whose token this is. Whether it still holds is decided in each transaction, never here."""

from gateway.authority import tokens
from gateway.model.call import Identity
from gateway.model.problems import Code, Problem
from gateway.store import authority
from gateway.store.batcher import Batcher
from gateway.store.database import Database

_MAX_REMEMBERED = 50_000


class Identifier:
    def __init__(self, database: Database, timeout_seconds: float) -> None:
        self._database = database
        # A credential never changes its caller, so this cannot go stale.
        self._known: dict[bytes, Identity] = {}
        self._batcher: Batcher[bytes, Identity | None] = Batcher(
            self._look_up, timeout_seconds=timeout_seconds
        )

    async def identify(self, token: str) -> Identity:
        identity = await self._by_digest(tokens.digest(token))
        if identity is None:
            raise Problem(
                Code.UNAUTHENTICATED,
                "This token is not known. Send a gateway token from `effect-gateway callers add`, "
                "not the tool's own credential.",
            )
        return identity

    async def _by_digest(self, digest: bytes) -> Identity | None:
        identity = self._known.get(digest)
        if identity is None and (identity := await self._batcher.submit(digest)):
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            self._known[digest] = identity
        return identity

    async def _look_up(self, digests: list[bytes]) -> list[Identity | None]:
        async with self._database.transaction() as tx:
            found = await authority.identities(tx, digests)
        return [found.get(digest) for digest in digests]
