"""A model's streamed answer: where its output and its end begin, and how it ended.

A stream that a server or a proxy closes early is good HTTP, and the SDKs take it for the whole
answer. Only its last event tells the two apart.
"""

import re
from enum import Enum, auto
from typing import Any

import aiohttp
import msgspec

from gateway.config.profiles.schema import EventDialect
from gateway.model.messages import Answer, Headers, header

EVENTS = "text/event-stream"
EVENT_END = re.compile(rb"(?:\r\n|\n|\r(?!\n))" * 2)  # with {2}, a search is five times slower
LONGEST_EVENT_END = 4


class Unfinished(aiohttp.ClientPayloadError):
    """The stream ended without its last event."""


class _Kind(Enum):
    OPENING = auto()  # or a comment
    PART = auto()
    CLOSING = auto()  # it tells a reader that the answer is complete, though more events follow
    LAST = auto()
    ERROR = auto()


class _Choice(msgspec.Struct):
    finish_reason: Any = None


class _Data(msgspec.Struct):
    type: str | None = None
    error: Any = None
    choices: list[_Choice] | None = None


_decode = msgspec.json.Decoder(_Data).decode
_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)


def _kind_of(data: bytes, dialect: EventDialect) -> _Kind:
    if not data:
        return _Kind.OPENING
    if dialect.last_data and data.startswith(dialect.last_data.encode()):
        return _Kind.LAST
    try:
        event = _decode(data)
    except _UNREADABLE:
        return _Kind.PART

    def has_type(pattern: str | None) -> bool:
        return bool(pattern and event.type and re.fullmatch(pattern, event.type))

    if has_type(dialect.error_types) or (dialect.fails_by_error_member and event.error):
        return _Kind.ERROR
    if has_type(dialect.last_types):
        return _Kind.LAST
    has_reason = any(choice.finish_reason for choice in event.choices or ())
    if has_type(dialect.closing_types) or (dialect.closes_by_finish_reason and has_reason):
        return _Kind.CLOSING
    return _Kind.OPENING if has_type(dialect.opening_types) else _Kind.PART


def _error_in(data: bytes) -> Any:
    """An event holds its error, or the response that has it, or else is the error."""
    try:
        event = msgspec.json.decode(data)
    except _UNREADABLE:
        raise Unfinished from None
    response = event.get("response")
    return event.get("error") or (isinstance(response, dict) and response.get("error")) or event


def media_type(headers: Headers) -> str:
    return header(headers, "content-type").partition(";")[0].strip().lower()


def is_stream(status: int, headers: Headers) -> bool:
    return status == 200 and media_type(headers) == EVENTS


def data_of(event: bytes) -> bytes:
    lines = event.splitlines()
    return b"\n".join([line[5:].removeprefix(b" ") for line in lines if line[:5] == b"data:"])


class Events:
    """Lets whole events through from the first output until the end begins, and holds the rest.

    So an error before any output is passed on as a whole answer, whose head has the effect's state.
    """

    def __init__(self, dialect: EventDialect) -> None:
        self._dialect = dialect
        self.held = bytearray()
        self._unread = 0  # where in `held` the first incomplete event begins
        self._seen: set[_Kind] = set()  # of the end
        self._has_last = bool(dialect.last_types or dialect.last_data)
        self._has_output = False
        self.error_event = b""  # the first one

    def feed(self, chunk: bytes) -> bytes:
        """What may be passed on now."""
        searched, passed = max(self._unread, len(self.held) - LONGEST_EVENT_END), 0
        self.held += chunk
        for end in [found.end() for found in EVENT_END.finditer(self.held, searched)]:
            self._read(end)
            passed = end if self._has_output and not self._seen else passed
        piece = bytes(self.held[:passed])
        del self.held[:passed]
        self._unread -= passed
        return piece

    def finish(self) -> bytes | None:
        """Where it ended in an error, a JSON body that says so, for the rules."""
        self._read(len(self.held))
        if self.error_event:
            error = _error_in(data_of(self.error_event))
            return msgspec.json.encode({"error": error, "output": self._has_output})
        if not (_Kind.LAST in self._seen if self._has_last else self._has_output):
            raise Unfinished
        return None

    def _read(self, end: int) -> None:
        event, self._unread = bytes(self.held[self._unread : end]), end
        kind = _kind_of(data_of(event).strip(), self._dialect)
        if kind is _Kind.OPENING or self.error_event:
            return
        if kind is _Kind.ERROR and (self._has_last or not self._has_output):
            self.error_event = event
            self._seen.add(kind)
            return
        self._has_output = True
        if kind in (_Kind.CLOSING, _Kind.LAST):
            self._seen.add(kind)


# What `on_chunk` is given when the stream that it has had pieces of will not be finished.
BROKEN = Answer(502, (), b"", whole=False)
