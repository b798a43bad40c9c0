"""Bearer tokens. Only their digests are stored, and 256 random bits need no slow hash."""

import hashlib
import secrets

# The prefix lets a secret scanner recognize one.
PREFIX = "egw_"


def mint() -> str:
    return PREFIX + secrets.token_hex(32)


def digest(token: str) -> bytes:
    return hashlib.sha256(b"token/1 " + token.encode()).digest()


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(8)}"
