"""Bearer tokens: making them, and telling whose one is.

Only their digests are stored, and 256 random bits need no slow hash. Whether a token still holds
is decided in each transaction, never here.
"""

import hashlib
import json
import secrets
import time
from collections.abc import Collection

from msgspec.structs import replace

from gateway.config.policy import Issuer
from gateway.model import users
from gateway.model.call import Identity
from gateway.model.key_secret import KeySecret
from gateway.model.problems import Code, Problem, shown
from gateway.store import authority
from gateway.store.postgres.batcher import Batcher
from gateway.store.postgres.database import Database

# The prefix lets a secret scanner recognize one.
PREFIX = "egw_"

_MAX_REMEMBERED = 50_000
# A subject can be unlinked and linked anew. Until a replica looks again, it finds the credential
# that was revoked, and so refuses.
_LINK_SECONDS = 1


def mint() -> str:
    return PREFIX + secrets.token_hex(32)


def digest(token: str) -> bytes:
    return hashlib.sha256(b"token/1 " + token.encode()).digest()


def subject_digest(issuer: str, subject: str) -> bytes:
    """Stands where a token's digest would. The prefixes differ, so no token can have it."""
    return hashlib.sha256(b"subject/1 " + json.dumps([issuer, subject]).encode()).digest()


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(8)}"


class Authenticator:
    def __init__(
        self,
        database: Database,
        timeout_seconds: float,
        secret: KeySecret,
        issuers: Collection[Issuer],
    ) -> None:
        self._verifier, self._secret = None, secret
        if issuers:
            from gateway.authority.oidc import Verifier  # slow to import

            self._verifier = Verifier(issuers)
        self._linked: dict[bytes, Identity] = {}
        self._linked_until = 0.0
        self._database = database
        # A credential never changes its caller, so this cannot go stale.
        self._known: dict[bytes, Identity] = {}
        self._batcher: Batcher[bytes, Identity | None] = Batcher(
            self._look_up, timeout_seconds=timeout_seconds
        )

    async def authenticate(self, token: str, resource: str | None = None) -> Identity:
        """A JWT may be for the `resource` that is being called, in place of the whole gateway."""
        if token.count(".") == 2:
            return await self._by_subject(token, resource)
        identity = await self._by_digest(digest(token))
        if identity is None:
            raise Problem(
                Code.UNAUTHENTICATED,
                "This token is not known. Send a gateway token from `effect-gateway callers add`, "
                "not the tool's own credential.",
            )
        return identity

    async def close(self) -> None:
        if self._verifier is not None:
            await self._verifier.close()

    async def _by_subject(self, token: str, resource: str | None) -> Identity:
        if self._verifier is None:
            raise Problem(
                Code.UNAUTHENTICATED,
                "This looks like a JWT, and the gateway trusts no issuer ([oidc.NAME]). Send a "
                "gateway token from `effect-gateway callers add`, not the tool's own credential.",
            )
        verified = await self._verifier.verify(token, resource)
        if time.monotonic() > self._linked_until:
            self._linked, self._linked_until = {}, time.monotonic() + _LINK_SECONDS
        linked, subject = self._linked, subject_digest(verified.issuer, verified.subject)
        identity = linked.get(subject) or await self._batcher.submit(subject)
        if identity is None:
            what = "agent" if verified.user else "subject"
            raise Problem(
                Code.UNAUTHENTICATED,
                f"This token is valid, but its {what} {shown(verified.subject)} is linked to no "
                "caller. An operator links it with `effect-gateway callers add NAME --issuer "
                f"{verified.issuer} --subject SUBJECT`.",
            )
        linked[subject] = identity
        user_id = verified.user and users.id_of(self._secret, verified.issuer, verified.user)
        return replace(
            identity, claims=verified.claims, valid_until=verified.valid_until, user_id=user_id
        )

    async def _by_digest(self, hashed: bytes) -> Identity | None:
        identity = self._known.get(hashed)
        if identity is None and (identity := await self._batcher.submit(hashed)):
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            self._known[hashed] = identity
        return identity

    async def _look_up(self, digests: list[bytes]) -> list[Identity | None]:
        async with self._database.transaction() as tx:
            found = await authority.identities(tx, digests)
        return [found.get(hashed) for hashed in digests]
