"""The memory that requests and answers take."""

import re

from gateway.model.messages import Request, header
from gateway.model.problems import Code, Problem

# The most that one value takes once parsed: a Decimal and its place in a list, or a field's name.
_VALUE_BYTES = 128
_BEFORE_A_VALUE = b",[{&"
_OTHER_BYTES = bytes(set(range(256)) - set(_BEFORE_A_VALUE))
_MIN_VALUES, _BODY_BYTES_A_VALUE = 1_000_000, 10
_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)


class Space:
    """Memory for one answer from a tool. This one has no limit."""

    @property
    def delay_seconds(self) -> float:
        """How much longer the tool may take, for the time that the gateway has held it up."""
        return 0

    async def grow_to(self, size: int) -> None:
        """Wait until this much of the answer may be held."""

    def clear(self) -> None:
        """What was read is held no longer."""


UNLIMITED = Space()


def parsed_bytes(request: Request) -> int:
    """An estimate from above, made without parsing."""
    query = text_bytes(request.query.encode()) if request.query else 0
    if header(request.headers, "content-encoding"):
        return query + request.size * _VALUE_BYTES // 2
    return query + text_bytes(request.body)


def text_bytes(text: bytes) -> int:
    return 2 * len(text) + _VALUE_BYTES * _count_values(text)


def refuse_too_many_values(document: bytes, max_bytes: int) -> None:
    """JSON of tiny values takes over thirty times its size."""
    limit = max(_MIN_VALUES, max_bytes // _BODY_BYTES_A_VALUE)
    if _count_values(document) > limit and _count_values(_STRINGS.sub(b"", document)) > limit:
        raise Problem(
            Code.TOO_LARGE,
            f"The body holds over {limit} JSON values. Split it, or have an operator raise "
            f"limits.max_body_bytes, which allows one value for every {_BODY_BYTES_A_VALUE} bytes.",
        )


def _count_values(text: bytes) -> int:
    return len(text.translate(None, _OTHER_BYTES))
