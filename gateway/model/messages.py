"""Requests and answers as they travel, and as they are stored."""

from collections.abc import Callable
from typing import Any, Self

import msgspec

from gateway.model.errors import GatewayError

# Names are in lower case. A name may repeat.
Headers = tuple[tuple[str, str], ...]

# A stored message is one line of JSON, then the body's bytes.
_FORMAT_VERSION = 1


class Request(msgspec.Struct, frozen=True):
    """What the tool receives, less the headers that the gateway adds."""

    method: str
    path: str  # percent-encoded as it came, below the tool's URL
    query: str
    headers: Headers
    body: bytes

    @property
    def size(self) -> int:
        """Of the body once decoded. gzip ends with that size, and zlib refuses a false one."""
        if self.body[:2] == b"\x1f\x8b" and header(self.headers, "content-encoding"):
            return max(len(self.body), int.from_bytes(self.body[-4:], "little"))
        return len(self.body)

    def pack(self) -> bytes:
        head = {"method": self.method, "path": self.path, "query": self.query}
        return _pack(head, self.headers, self.body)

    @classmethod
    def unpack(cls, stored: bytes) -> Self:
        head, headers, body = _unpack(stored)
        return cls(head["method"], head["path"], head["query"], headers, body)


class Answer(msgspec.Struct, frozen=True):
    status: int
    headers: Headers
    body: bytes
    whole: bool = True  # False where `body` is only the start

    def start(self, size: int) -> "Answer":
        """The answer cut to `size` bytes, to keep as evidence."""
        if len(self.body) <= size:
            return self
        return Answer(self.status, self.headers, self.body[:size], whole=False)

    def pack(self) -> bytes:
        return _pack({"status": self.status, "whole": self.whole}, self.headers, self.body)

    @classmethod
    def unpack(cls, stored: bytes) -> Self:
        head, headers, body = _unpack(stored)
        return cls(head["status"], headers, body, head["whole"])


# Is given each piece of an answer as it arrives, for a caller that should not wait for the whole.
Tap = Callable[[Answer], None]

JSON_HEADERS: Headers = (("content-type", "application/json"),)


def header(headers: Headers, name: str) -> str:
    """A header's value, with repeats joined as HTTP does. Empty where it is absent."""
    return ", ".join([value for other, value in headers if other == name])


def _pack(head: dict[str, Any], headers: Headers, body: bytes) -> bytes:
    line = msgspec.json.encode({"version": _FORMAT_VERSION, **head, "headers": headers})
    return b"".join((line, b"\n", body))


def _unpack(stored: bytes) -> tuple[dict[str, Any], Headers, bytes]:
    line, _, body = stored.partition(b"\n")
    head = msgspec.json.decode(line)
    if head["version"] != _FORMAT_VERSION:
        raise GatewayError("This message was stored by a newer release. Upgrade the gateway.")
    return head, tuple((name, value) for name, value in head["headers"]), body
