"""Taking a tool's credentials out of what it says. No I/O."""

import base64
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import compress
from weakref import WeakSet

from gateway.config.credentials import Credentials
from gateway.model.messages import Answer, Headers
from gateway.tools.escapes import ESCAPE_ALPHABET, ESCAPE_BYTES, Sought, unescaped

MARK = ("effect-redacted", "true")
WITHHELD = (MARK[0], "body")  # it could not be searched
DIGESTS = re.compile(r"digest|md5|checksum|crc32|sha-?(1|256)|x-goog-hash")
HINT_BYTES = 3

REDACTED = b"[redacted]"
_MIN_BASE64_BYTES = 6  # a shorter secret's base64 would occur by chance
_RECENT = 4  # each one more slows the search of every answer
_WIDEST = 4  # UTF-32's bytes to a character
_OPEN_ESCAPE = re.compile(rb"(?<!\\)(?:\\\\)*(\\(?:u[0-9A-Fa-f]{0,3})?)\Z")


class Redactor:
    """False where it has nothing to look for."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        spellings = dict(pair for secret in sorted(secrets) for pair in _spellings(secret))
        self._sought = [(Sought(text), stand_in) for text, stand_in in spellings.items()]
        self._anchors = {sought.anchor for sought, _ in self._sought}
        self._lowered = [secret.lower() for secret in secrets]
        plain = [sought.plain for sought, _ in self._sought]
        self._alphabet = bytes(set(ESCAPE_ALPHABET).union(*plain))
        hints = {re.split(rb"(?<=.)[^\w-]", each[: HINT_BYTES + 1])[0] for each in plain}
        self._hints = re.compile(b"|".join(map(re.escape, hints)))
        # The most bytes that one occurrence can take.
        self.reach = ESCAPE_BYTES * max(map(len, plain), default=0)

    def __bool__(self) -> bool:
        return bool(self._sought)

    def redact(self, data: bytes) -> bytes:
        return self.split(data)[0] if self._sought and self._suspects(data) else data

    def headers(self, headers: Headers) -> Headers:
        """One whose name holds a credential is left out."""
        if not self._sought:
            return headers
        text = "\n".join([f"{name}\n{value}" for name, value in headers])
        lowered = text.lower()
        if not (self._suspects(text.encode("latin-1")) or any(map(lowered.count, self._lowered))):
            return headers
        return tuple(
            (name, self.redact(value.encode("latin-1")).decode("latin-1"))
            for name, value in headers
            if not any(map(name.count, self._lowered))
            and self.redact(name.encode()) == name.encode()
        )

    def answer(self, answer: Answer) -> Answer:
        """For one that is whole and not compressed."""
        body = self.redact(answer.body)
        if body == answer.body:
            return answer
        return Answer(answer.status, marked(answer.headers), body, answer.whole)

    def without_start(self, data: bytes) -> bytes:
        """Less an end that is the start of a credential."""
        passed, held = self.split(data, more=True)
        return passed if len(held) > HINT_BYTES and self.may_begin(held) else data

    def split(self, data: bytes, more: bool = False, padded: bool = False) -> tuple[bytes, bytes]:
        """What may be passed on, and the end that `more` bytes could make a credential of.

        With `padded`, every byte keeps its place.
        """
        narrow = _narrow(data)
        spans, held = self.find(narrow, more)
        if not spans and held == len(narrow):
            return data, b""
        places: range | list[int] = range(len(data) + 1)
        if len(narrow) < len(data):
            places = [*compress(places, data), len(data)]
        pieces, done = [], 0
        for start, end, stand_in in spans:
            if end > held:
                held = min(held, start)
                break
            first, last = max(places[start], done), places[end - 1] + 1
            if first < last:
                gap = bytes(min(places[start + 1] - places[start], _WIDEST) - 1)
                if padded:
                    stand_in = stand_in.ljust(end - start, b"*")
                wide = gap.join(bytes([byte]) for byte in stand_in) if gap else stand_in
                if padded:
                    wide = wide[: last - first].ljust(last - first, b"*")
                pieces += [data[done:first], wide]
                done = last
        cut = max(places[held], done, len(data) - _WIDEST * self.reach)
        return b"".join((*pieces, data[done:cut])), data[cut:]

    def _suspects(self, data: bytes) -> bool:
        data = _narrow(data)
        if any(map(data.__contains__, self._anchors)):
            return True
        return bool(plain := unescaped(data)) and any(map(plain.__contains__, self._anchors))

    def may_begin(self, data: bytes) -> bool:
        """Quick. False where it holds no more than `HINT_BYTES` of the start of any credential."""
        return bool(self._hints.search(data) or self._hints.search(unescaped(data)))

    def find(self, data: bytes, more: bool) -> tuple[list[tuple[int, int, bytes]], int]:
        """Each span with what takes its place, and where the end that must be held begins."""
        held = tail = len(data)
        if more:  # only the last word can be unfinished, so a whole line or event never waits
            last = data[-self.reach :]
            tail -= len(last) - len(last.rstrip(self._alphabet))
        plain, spans = unescaped(data), []
        for sought, stand_in in self._sought:
            start = 0 if sought.anchor in data or sought.anchor in plain else tail
            if start < len(data):
                found, unfinished = sought.find(data, start, more)
                spans += [(_outside_escape(data, first), end, stand_in) for first, end in found]
                held = min(held, unfinished)
        spans.sort(key=lambda span: (span[0], -span[1]))
        return spans, _outside_escape(data, held) if held < len(data) else held


NOTHING = Redactor()


class Redactors:
    """A tool's two. What may be no secret is left in a success, where it would be a result."""

    def __init__(self, credentials: Credentials) -> None:
        self._first = credentials
        self._held = WeakSet([credentials])
        self._recent: dict[str, deque[Credentials]] = {}
        self._build()

    def add(self, source: str, credentials: Credentials) -> None:
        """They are sought while they are among the latest of their source, or anyone holds them."""
        self._recent.setdefault(source, deque(maxlen=_RECENT)).append(credentials)
        self._held.add(credentials)
        self._build()

    def _build(self) -> None:
        certain = {secret for each in self._held for secret in each.certain}
        self.successes = Redactor(certain)
        self.failures = Redactor(certain.union(*(each.possible for each in self._held)))

    def of(self, success: bool) -> Redactor:
        return self.successes if success else self.failures


class Stream:
    """Redacts bytes that come in pieces."""

    def __init__(self, redactor: Redactor, padded: bool = False) -> None:
        self._redactor, self._padded, self._held = redactor, padded, b""
        self.changed = False

    def feed(self, piece: bytes) -> bytes:
        """What may be passed on now. An empty piece is the end."""
        if not self._redactor:
            return piece
        data = self._held + piece
        if not piece and self._redactor.redact(data) == data:
            self._held = b""
            return data
        passed, self._held = self._redactor.split(data, bool(piece), self._padded)
        self.changed |= passed != data[: len(data) - len(self._held)]
        return passed


def marked(headers: Headers) -> Headers:
    """For a body that was changed: less what describes the tool's own."""
    stale = ("etag", MARK[0])
    kept = (pair for pair in headers if pair[0] not in stale and not DIGESTS.search(pair[0]))
    return (*kept, MARK)


def _spellings(secret: str) -> Iterator[tuple[str, bytes]]:
    """Each with what takes its place. A number stays a number, and base64 stays base64."""
    yield secret, b"9" * len(secret) if secret.isdecimal() else REDACTED
    plain = secret.encode(errors="surrogateescape")
    if len(plain) >= _MIN_BASE64_BYTES:
        filler = REDACTED.ljust(len(plain), b"*")[: len(plain)]
        for offset in range(3):
            text, stand_in = _base64(plain, offset).decode(), _base64(filler, offset)
            yield text, stand_in
            yield text.replace("+", "-").replace("/", "_"), stand_in


def _base64(plain: bytes, offset: int) -> bytes:
    """The characters that depend on `plain` alone, where it follows `offset` other bytes."""
    return base64.b64encode(bytes(offset) + plain)[
        (0, 2, 3)[offset] : (offset + len(plain)) * 4 // 3
    ]


def _narrow(data: bytes) -> bytes:
    """UTF-16 and UTF-32 spell ASCII with NULs between."""
    return data.translate(None, b"\0") if 0 in data else data


def _outside_escape(data: bytes, place: int) -> int:
    """To replace half of an escape would leave JSON invalid."""
    found = _OPEN_ESCAPE.search(data, max(0, place - ESCAPE_BYTES), place)
    return found.start(1) if found else place
