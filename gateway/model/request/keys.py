"""Idempotency keys, their digests, and how a header gives one."""

import hashlib
import re
from collections.abc import Sequence

import msgspec

from effect_client.protocol.key_header import unrepeated
from gateway.model import users
from gateway.model.problems import Code, Problem
from gateway.model.request import exact_json

MAX_KEY_LENGTH = 255
# A user's digest starts as the caller's own would, so that an operator can find a key without its
# user. That is less than a block of the cipher, so keyed digests do not show it.
CALLER_BYTES = 12

_PRINTABLE = re.compile(rf"[ -~]{{1,{MAX_KEY_LENGTH}}}")
_QUOTED = re.compile(r'"((?:[^"\\]|\\["\\])*)"')


class Key(msgspec.Struct, frozen=True):
    values: tuple[str, ...]
    operation: str | None = None  # set for a business key

    @property
    def text(self) -> str:
        """The key as people see it."""
        if self.operation is None:
            return self.values[0]
        return f"{self.operation}:{exact_json.canonical(self.values).decode()}"

    @property
    def unrepeated(self) -> "Key | None":
        """`7`, of the key `7, 7`."""
        once = unrepeated(self.values[0]) if "," in self.values[0] else self.values[0]
        return Key((once,)) if self.operation is None and once != self.values[0] else None

    def digest(self, principal: str | None, tool: str) -> bytes:
        """What effects are stored and found by. Changing this would make old retries new.

        A key that callers share has no principal.
        """
        scope = ["effect-key/1", principal, tool, self.operation, self.values]
        digest = hashlib.sha256(exact_json.canonical(scope)).digest()
        caller, user_id = users.parts(principal or "")
        if user_id:
            return self.digest(caller, tool)[:CALLER_BYTES] + digest[CALLER_BYTES:]
        return digest

    def digests(self, principal: str, tool: str) -> list[bytes]:
        """Those that it may be stored under. A business key is usually one for all users."""
        scopes = [principal, users.parts(principal)[0]] if self.operation else [principal]
        return [self.digest(scope, tool) for scope in dict.fromkeys(scopes)]


def from_header(values: Sequence[str]) -> Key:
    """Read `Idempotency-Key`, quoted as a structured field or bare as most clients send it."""
    if not values:
        raise Problem(
            Code.KEY_MISSING,
            "This call has side effects, so it needs an Idempotency-Key header. Choose a key "
            "that names the intent and stays the same when you retry.",
        )
    # A header that was set twice arrives from many clients as `key, key`.
    key = given(_once(values[0]))
    if len(values) > 1 and any(given(_once(other)) != key for other in values):
        raise Problem(Code.KEY_INVALID, "The request has two different keys. Send one.")
    return key


def as_written(values: Sequence[str]) -> Key | None:
    """The key that a client which quotes nothing meant, where `from_header` reads a shorter one."""
    text = values[0] if values else ""
    return Key((text,)) if _once(text) != text and _PRINTABLE.fullmatch(text) else None


def given(text: str) -> Key:
    """A key that is named outside a header, quoted or bare."""
    return plain(_unquoted(text))


def plain(text: str) -> Key:
    if not _PRINTABLE.fullmatch(text):
        odd = next((each for each in text if not " " <= each <= "~"), None)
        cause = f"holds {odd!a} (U+{ord(odd):04X})" if odd else f"has {len(text)}"
        raise Problem(
            Code.KEY_INVALID,
            f"A key is 1 to {MAX_KEY_LENGTH} printable ASCII characters, and this one {cause}.",
        )
    return Key((text,))


def quoted(text: str) -> str:
    """As a header's value that `from_header` takes as it stands."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def from_text(text: str) -> Key | None:
    """The business key that `Key.text` shows as this, if any."""
    operation, _, values = text.partition(":")
    try:
        return Key(msgspec.json.decode(values, type=tuple[str, ...]), operation)
    except (msgspec.DecodeError, UnicodeError):
        return None


def upstream_key(gateway_name: str, key_digest: bytes, generation: int) -> str:
    """The key that the tool sees. It is shaped as a UUID, which the strictest APIs ask for."""
    scope = ["upstream-key/1", gateway_name, key_digest.hex(), generation]
    digits = hashlib.sha256(exact_json.canonical(scope)).hexdigest()
    variant = "89ab"[int(digits[16], 16) % 4]
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:32]}"


def _once(value: str) -> str:
    return unrepeated(value) if "," in value and not _QUOTED.fullmatch(value) else value


def _unquoted(value: str) -> str:
    if not value.startswith('"'):
        return value
    quoted = _QUOTED.fullmatch(value)
    if quoted is None:
        raise Problem(Code.KEY_INVALID, "The key starts with a quote but is not one quoted string.")
    return re.sub(r"\\(.)", r"\1", quoted[1])
