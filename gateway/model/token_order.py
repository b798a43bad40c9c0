"""Which of a caller's tokens an unfinished effect keeps, for decisions in the caller's absence."""

import msgspec

from gateway.model.call import Identity
from gateway.model.effect import Effect

# Tokens that cannot be put in order replace each other, with a receipt each time, until the
# effect has changed this often since its request.
_MAX_UNORDERED_CHANGES = 50


def replaces(identity: Identity, effect: Effect) -> bool:
    """Whether a retry's token takes the place of the effect's. An older one never does."""
    if identity.credential_id == effect.credential_id:
        if identity.claims == effect.claims:
            return False
        given, kept = _issued(identity.claims), _issued(effect.claims)
        if given is not None and kept is not None and given != kept:
            return given > kept
    return effect.revision - (effect.request_revision or 0) < _MAX_UNORDERED_CHANGES


def latest(identity: Identity, effect: Effect) -> Identity:
    """The retry's credential, with the effect's claims unless the retry's replace them."""
    if identity.credential_id != effect.credential_id or replaces(identity, effect):
        return identity
    return msgspec.structs.replace(identity, claims=effect.claims)


def _issued(claims: bytes | None) -> int | None:
    """`iat` is optional, and an issuer's later token also expires later."""
    try:
        read = msgspec.json.decode(claims or b"", type=dict[str, msgspec.Raw])
        return int(msgspec.json.decode(read.get("iat") or read["exp"]))
    except (KeyError, TypeError, ValueError, msgspec.DecodeError):
        return None
