"""The user that an agent acts for. Effects, budgets and receipts know a user only by an id."""

import hashlib
import re
from urllib.parse import quote

import msgspec

from gateway.model.key_secret import FINGERPRINT_BYTES, KeySecret

NOBODY = ""  # in a filter: what a caller did for no user
PLACEHOLDER = "{user}"
MAX_NAME_LENGTH = 1000

_ID = re.compile(r"user_[0-9a-f]{32}")


class _Claims(msgspec.Struct):
    sub: str


def id_of(secret: KeySecret, issuer: str, name: str) -> str:
    """Keyed, so that no export confirms a guess at a name."""
    digest = hashlib.sha256(msgspec.json.encode(["user/1", issuer, name])).digest()
    return f"user_{secret.keyed(digest)[FINGERPRINT_BYTES:][:16].hex()}"


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def is_name(text: str) -> bool:
    return text.isprintable() and text == text.strip() and 0 < len(text) <= MAX_NAME_LENGTH


def name_in(claims: bytes | None, user_id: str | None) -> str | None:
    """None where there is no user, or the claims are erased."""
    return msgspec.json.decode(claims, type=_Claims).sub if user_id and claims else None


def principal(caller: str, user_id: str | None) -> str:
    """Whose keys, answers and runs these are. No caller's name has a slash."""
    return f"{caller}/{user_id}" if user_id else caller


def parts(principal: str) -> tuple[str, str]:
    """The caller, and the user or `NOBODY`."""
    caller, _, user_id = principal.partition("/")
    return caller, user_id


def filled(header_value: str, name: str) -> str:
    """No name ends the header, a list's item, a parameter or a quoted string."""
    return header_value.replace(PLACEHOLDER, quote(name, safe="@|:+/"))
