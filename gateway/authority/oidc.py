"""Checking a JWT. Which caller it stands for, and whether that still holds, is the database's."""

import hashlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jwt

from gateway.authority.jwks import Keys, KeySet
from gateway.authority.policy import documents
from gateway.config.policy import Issuer
from gateway.model import users
from gateway.model.problems import Code, Problem, shown

_MAX_REMEMBERED = 10_000
_REQUIRED = ["exp", "iss", "aud", "sub"]


@dataclass(frozen=True, slots=True)
class VerifiedJwt:
    issuer: str
    subject: str  # the caller's
    user: str | None
    claims: bytes
    valid_until: int
    keys: Keys  # the fetch that it was checked against


class Verifier:
    def __init__(self, issuers: Iterable[Issuer]) -> None:
        self._issuers = {each.issuer: (each, KeySet(each)) for each in issuers}
        self._checked: dict[tuple[bytes, str | None], VerifiedJwt] = {}

    async def verify(self, token: str, resource: str | None = None) -> VerifiedJwt:
        asked = hashlib.sha256(token.encode()).digest(), resource
        known = self._checked.get(asked)
        if known is not None:
            keys = await self._issuers[known.issuer][1].current()
            if keys is known.keys and time.time() < known.valid_until:
                return known
        verified = await self._check(token, resource)
        if len(self._checked) >= _MAX_REMEMBERED:
            self._checked.clear()
        self._checked[asked] = verified
        return verified

    async def close(self) -> None:
        for _, key_set in self._issuers.values():
            await key_set.close()

    async def _check(self, token: str, resource: str | None) -> VerifiedJwt:
        # Read unverified only to choose among configured issuers. No address in a token is used.
        try:
            parts = jwt.decode_complete(token, options={"verify_signature": False})
            claims = documents.claims(jwt.utils.base64url_decode(token.split(".")[1]))
        except (jwt.PyJWTError, Problem, ValueError, RecursionError):
            raise _refusal("is not a well-formed JWT") from None
        issuer, algorithm = parts["payload"].get("iss"), str(parts["header"].get("alg"))
        if not isinstance(issuer, str) or issuer not in self._issuers:
            raise _refusal(f"is from the issuer {shown(str(issuer))}, which is not configured")
        settings, key_set = self._issuers[issuer]
        if algorithm not in settings.algorithms:
            accepted = ", ".join(settings.algorithms)
            raise _refusal(f"is signed with {shown(algorithm)}; accepted: {accepted}")
        if "cnf" in parts["payload"]:
            raise _refusal("is bound to a key (cnf), and the gateway checks only bearer tokens")
        kind = str(parts["header"].get("typ")).lower().removeprefix("application/")
        if kind.endswith("+jwt") and kind != "at+jwt":
            raise _refusal(f"is of the type {shown(kind)}, which is no access token")

        audiences = (*settings.audience, resource) if resource else settings.audience
        # The second round finds a key that the issuer has only just begun to use.
        for look_up in (key_set.current, key_set.fresh):
            keys = await look_up()
            for key in keys[algorithm]:
                named = parts["header"].get("kid", key.key_id)
                if key.key_id in (None, named) and _is_valid(token, key, settings, audiences):
                    valid_until = int(parts["payload"]["exp"]) + int(settings.leeway_seconds)
                    who = _caller_and_user(parts["payload"], settings.caller_claim)
                    return VerifiedJwt(issuer, *who, claims, valid_until, keys)
        raise _refusal("is not signed by a key that its issuer publishes")


def _caller_and_user(claims: dict[str, Any], caller_claim: str | None) -> tuple[str, str | None]:
    """A token that lacks the claim is its subject's own."""
    subject: str = claims["sub"]
    # A claim's own name may have dots, as a URL does.
    steps = [caller_claim] if caller_claim in claims else (caller_claim or "").split(".")
    if caller_claim is None or steps[0] not in claims:
        return subject, None
    agent: Any = claims
    for step in steps:
        agent = agent.get(step) if isinstance(agent, dict) else None
    if not isinstance(agent, str):
        raise _refusal(f"does not name its agent as text in {caller_claim}")
    if not users.is_name(subject):
        raise _refusal(
            f"names a user that is not 1 to {users.MAX_NAME_LENGTH} printable characters, with no "
            "space at either end"
        )
    return agent, None if agent == subject else subject


def _is_valid(token: str, key: jwt.PyJWK, settings: Issuer, audiences: tuple[str, ...]) -> bool:
    """False where the key does not fit. Raises where it does, and the claims do not hold."""
    try:
        jwt.decode(
            token,
            key,
            algorithms=settings.algorithms,
            audience=audiences,
            issuer=settings.issuer,
            leeway=settings.leeway_seconds,
            options={"require": _REQUIRED, "enforce_minimum_key_length": True},
        )
    except (jwt.InvalidSignatureError, jwt.InvalidKeyError):
        return False
    except jwt.ExpiredSignatureError:
        raise _refusal("has expired. Get a new one, and retry with the same key") from None
    except jwt.ImmatureSignatureError:
        raise _refusal("is not valid yet. Check the issuer's clock and the gateway's") from None
    except jwt.InvalidAudienceError:
        raise _refusal(f"is not for the audience {' or '.join(audiences)}") from None
    except jwt.MissingRequiredClaimError as error:
        raise _refusal(f"lacks the claim {error.claim}") from None
    except (jwt.PyJWTError, TypeError, OverflowError):
        raise _refusal("has a malformed header or claim") from None
    return True


def _refusal(fault: str) -> Problem:
    return Problem(Code.UNAUTHENTICATED, f"This token {fault}.")
