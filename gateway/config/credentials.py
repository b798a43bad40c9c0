"""Which of the values that a tool is given are credentials.

To miss one is a leak, and to take an id or a path for one corrupts answers. So what is certain is
kept out of everything, and what is only possible out of failures and the log.
"""

import base64
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

_MIN_LENGTH = 6
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORD = re.compile(
    r"auth|authorization|authentication|bearer|cookie|credentials?|jwt|pass|passphrase|pat|pwd"
    r"|signature|\w*(key|token|secret|password|passwd)"
)
# A name that ends so says what something is called, or where it is.
_PLAIN_NAME = re.compile(
    r"\b(id|sid|account|tenant|org|organization|project|workspace|version|user|username|email|name"
    r"|type|method|mode|file|dir|folder|(idempotency|public|project|partition) key)$"
)
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20}|(?:[a-z]*[A-Z]){4}[A-Za-z]{20}")
_ORDINARY = re.compile(r".{0,7}|[A-Za-z][a-z]{0,14}|[A-Z]{0,15}|\d{0,15}")
_SCHEME = re.compile(r"([A-Za-z][\w-]*) +(\S+)")
_LOGIN = re.compile(r"://([^/@:\s]*:[^/\s]*)@")
_PAIR = re.compile(r"""([\w.-]+)["']?\s*[=:]\s*["']?((?i:bearer |basic |token )?[^\s"'&;,]+)""")


@dataclass(frozen=True, repr=False)
class Credentials:
    certain: set[str] = field(default_factory=set)
    possible: set[str] = field(default_factory=set)
    # For each setting that holds any, whether one is certain.
    settings: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Given:
    """A value that the tool gets, and agents do not."""

    setting: str  # such as `headers.authorization`
    name: str  # the header's, the variable's or the option's
    value: str = field(repr=False)


def find(
    given: Iterable[Given], variables: Mapping[str, str], declared: Mapping[str, bool]
) -> Credentials:
    """`variables` are those that `${...}` read. `declared` is by name, in lower case."""
    found = Credentials()
    for each in given:
        used = {name: value for name, value in variables.items() if value and _feeds(value, each)}
        for secret, certain in _secrets(each, used, declared):
            # At either end, these could be the JSON around a credential.
            secret = secret.strip().strip('\\"')
            if len(secret) >= (1 if certain else _MIN_LENGTH):
                (found.certain if certain else found.possible).add(secret)
                found.settings[each.setting] = certain or found.settings.get(each.setting, False)
    return found


def _feeds(value: str, given: Given) -> bool:
    """A URL's host is no secret, whatever gave it."""
    if given.setting == "url" and value in "/".join(given.value.split("/")[:3]):
        return False
    return value in given.value


def _secrets(
    given: Given, variables: Mapping[str, str], declared: Mapping[str, bool]
) -> Iterator[tuple[str, bool]]:
    if declared.get(given.name.lower()) is False:
        return
    cleared = [value for name, value in variables.items() if declared.get(name.lower()) is False]
    for name, value in ((given.name, given.value), *variables.items()):
        if declared.get(name.lower()):
            yield _without_scheme(value), True
            yield from _parts(name, value)
        elif value not in cleared and _without_scheme(value) not in cleared:
            yield from _by_name(name, value)
    for name, value in variables.items():
        if value in cleared:
            continue
        yield _without_scheme(value), False
        if not (_is_plain(name) or _is_plain(given.name) or _is_path(value)):
            path = re.sub(r"^\w+://[^/]*", "", value)
            yield from ((part, True) for part in re.split(r"[\s/?&]", path) if _RANDOM.search(part))


def _by_name(name: str, value: str) -> Iterator[tuple[str, bool]]:
    if _is_secret(name) and not re.match(r"\w+://|[{\[]", value) and not _is_path(value):
        yield from _credential(name, value)
    for login in _LOGIN.findall(value):
        yield from _login(login)
        yield from _login(unquote(login))
    for inner, part in _PAIR.findall(value):
        if _is_secret(inner) and not part.startswith("//") and not _is_path(part):
            yield from _credential(inner, part)


def _credential(name: str, value: str) -> Iterator[tuple[str, bool]]:
    token = _without_scheme(value)
    yield _judged(token)
    if _ORDINARY.fullmatch(token):  # `Bearer secret` is no ordinary word, though `secret` is
        yield _judged(value)
    yield from _parts(name, value)


def _parts(name: str, value: str) -> Iterator[tuple[str, bool]]:
    if "cookie" in name.lower():
        yield from (_judged(part) for _, part in _PAIR.findall(value))
    if value.lower().startswith("basic "):
        try:
            login = base64.b64decode(_without_scheme(value) + "==").decode()
        except ValueError:
            return
        yield from _login(login)


def _login(login: str) -> Iterator[tuple[str, bool]]:
    """Some APIs take their key as the user. Beside a long password, a user is an account's id."""
    user, _, password = login.partition(":")
    yield _judged(password)
    yield user, len(password) < 16 <= len(user) and "@" not in user
    if password and _ORDINARY.fullmatch(password):
        yield _judged(login)


def _judged(secret: str) -> tuple[str, bool]:
    """A short value, a word or a number also occurs in answers by itself."""
    return secret, not _ORDINARY.fullmatch(secret)


def _without_scheme(value: str) -> str:
    return found[2] if (found := _SCHEME.fullmatch(value)) else value


def _is_path(value: str) -> bool:
    return "/" in value and os.path.exists(value)  # noqa: PTH110 (`Path` raises for a long name)


def _is_secret(name: str) -> bool:
    words = _WORD.findall(name)
    return any(_SECRET_WORD.fullmatch(word.lower()) for word in words) and not _is_plain(name)


def _is_plain(name: str) -> bool:
    return _PLAIN_NAME.search(" ".join(_WORD.findall(name)).lower()) is not None
