"""Business keys: those that the gateway makes from the request itself."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from gateway.model import users
from gateway.model.problems import Code, Problem
from gateway.model.request import exact_json, fingerprint, forms
from gateway.model.request.content import BodyKind, Content
from gateway.model.request.fields import as_text, field
from gateway.model.request.keys import MAX_KEY_LENGTH, Key

BY_ARGUMENTS = "arguments"
OPTIONAL = "?"

_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_EMAIL = r"[^\s@/:]{1,64}@[^\s@/:.]{1,63}(\.[^\s@/:.]{1,63}){1,20}"
_CASELESS = re.compile(f"{_UUID}|{_EMAIL}", re.IGNORECASE)
_ANY_NESTING = 200


class KeyRules(Struct, frozen=True):
    """What an operation says of its business key."""

    fields: tuple[str, ...] = ()  # none where the whole request is the key
    window_seconds: float | None = None
    superseded_by: tuple[str, ...] = ()  # operations
    is_shared: bool = False
    share_answer: bool = False
    by_user: bool = False


class BusinessKey(Struct, frozen=True):
    spellings: tuple[Key, ...]
    rules: KeyRules
    # Of each spelling, with its caller. A shared key has the caller's own too, so that a change of
    # `key_scope` forgets nothing and a caller finds only what it has reached. `key` comes first.
    digests: dict[bytes, str | None]

    @classmethod
    def of(
        cls, spellings: Sequence[Key], rules: KeyRules, principal: str, tool: str
    ) -> "BusinessKey":
        caller = principal if rules.by_user else users.parts(principal)[0]
        scopes = (None, caller) if rules.is_shared else (caller,)
        digests = {key.digest(scope, tool): scope for key in spellings for scope in scopes}
        return cls(tuple(spellings), rules, digests)

    @property
    def key(self) -> Key:
        return self.spellings[0]

    def digests_of_others(self, callers: Iterable[str], tool: str) -> list[bytes]:
        """As those callers have it where it is not shared."""
        others = [each for each in callers if each not in self.digests.values()]
        return [key.digest(each, tool) for each in others for key in self.spellings]

    def digest_with(self, value: str, tool: str) -> bytes:
        scope = next(iter(self.digests.values()))
        return Key((*self.key.values, value), self.key.operation).digest(scope, tool)


def spelled(value: Any) -> Any:
    """The one spelling of a value. Absent, null and blank are all empty text."""
    if isinstance(value, list):
        return list(map(spelled, value))
    if isinstance(value, dict):
        return {name: spelled(member) for name, member in value.items()}
    text = unicodedata.normalize("NFC", as_text(value) or "").strip()
    return text.lower() if _CASELESS.fullmatch(text) else text


def spellings(operation: str, values: Sequence[Any]) -> list[Key]:
    """The key, and then the key as it was written, which is how release 0.1.0 stored it."""
    found = [Key(tuple(_short(spelled(value)) for value in values), operation)]
    written = tuple(as_text(value) or "" for value in values)
    if written != found[0].values and all(0 < len(each) <= MAX_KEY_LENGTH for each in written):
        found.append(Key(written, operation))
    return found


def given(key: Key) -> list[Key]:
    """The spellings of a key that a person or a record names. A list or an object is JSON."""
    if key.operation is None:
        return [key]
    as_json = list(map(_parsed, key.values))
    found = (*spellings(key.operation, as_json), *spellings(key.operation, key.values))
    return list(dict.fromkeys(found))


def as_given(value: Any) -> str:
    """A value as `given` takes it."""
    is_nested = isinstance(value, list | dict)
    return exact_json.canonical(value).decode() if is_nested else as_text(value) or ""


def values_of(operation: str, selectors: Sequence[str], content: Content) -> list[Any]:
    return [_value(operation, selector, content) for selector in selectors]


def loose_fingerprint(
    bound: dict[str, Any], content: Content, operation: str, selectors: Sequence[str]
) -> bytes:
    """Of what `fingerprint.bound` gave, however the key's fields are spelled."""
    # A parameter does not show doubled or trailing slashes, which some tools do tell apart.
    slashes = [not segment for segment in bound["path"]]
    rest, values = bound | {"path": content.path, "operation": [operation, slashes]}, []
    for each in (field(selector.removesuffix(OPTIONAL)) for selector in selectors):
        rest[each.source] = each.removed_from(rest.get(each.source))
        values.append(spelled(each.value(content)))
    return fingerprint.digest([values, rest])


def subject_text(value: Any) -> str | None:
    """A subject as it is stored. Two that differ stay apart, however long they are."""
    text = as_given(spelled(value) if isinstance(value, list | dict) else value)
    text = text.encode(errors="replace").decode().replace("\0", "?")
    if len(text) > MAX_KEY_LENGTH:
        digest = fingerprint.digest(spelled(text)).hex()
        return f"{spelled(text)[: MAX_KEY_LENGTH - len(digest) - 3]}...{digest}"
    return text or None


def subject_keys(subject: str) -> list[bytes]:
    """As `spellings`, for `Effect.subject_key`."""
    texts = dict.fromkeys((spelled(subject), subject))
    return [hashlib.sha256(f"subject/1 {text}".encode()).digest() for text in texts]


def _value(operation: str, selector: str, content: Content) -> Any:
    name = selector.removesuffix(OPTIONAL)
    wanted, about = field(name), f"The operation {operation} is identified by {name}, which"
    value = wanted.value(content)
    is_unread = wanted.source == "body" and content.kind is BodyKind.BYTES
    if spelled(value) == "" and (name == selector or (is_unread and content.may_hide_fields)):
        hint = " Its body was not read: for JSON, send Content-Type: application/json." * is_unread
        raise Problem(Code.KEY_MISSING, f"{about} this request lacks.{hint}")
    is_form = wanted.source == "query" or content.kind is BodyKind.FORM
    why = "It is given twice. Send it once." if is_form and _repeats(value) else None
    if why := why or wanted.ambiguity(content):
        raise Problem(Code.KEY_INVALID, f"{about} is ambiguous in this request. {why}")
    return forms.with_texts(value) if is_form else value


def _repeats(value: Any) -> bool:
    """A form has a list only where a name is repeated."""
    return (
        any(map(_repeats, value.values())) if isinstance(value, dict) else isinstance(value, list)
    )


def _short(value: Any) -> str:
    text = value if isinstance(value, str) else exact_json.canonical(value).decode()
    if len(text) <= MAX_KEY_LENGTH:
        return text
    return f"sha256:{fingerprint.digest(text).hex()}"


def _parsed(text: str) -> Any:
    if text.lstrip().startswith(("[", "{")):
        with suppress(Problem, UnicodeError):
            return exact_json.parse(text.encode(), _ANY_NESTING)
    return text
