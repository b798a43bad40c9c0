"""Bearer tokens. Only their digests are stored, and 256 random bits need no slow hash."""

import hashlib
import json
import secrets

# The prefix lets a secret scanner recognize one.
PREFIX = "egw_"


def mint() -> str:
    return PREFIX + secrets.token_hex(32)


def digest(token: str) -> bytes:
    return hashlib.sha256(b"token/1 " + token.encode()).digest()


def subject_digest(issuer: str, subject: str) -> bytes:
    """Stands where a token's digest would. The prefixes differ, so no token can have it."""
    return hashlib.sha256(b"subject/1 " + json.dumps([issuer, subject]).encode()).digest()


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(8)}"
