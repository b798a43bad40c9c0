"""Undoing an answer's compression. However much it inflates, little is held at once."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

PIECE_BYTES = 256 * 1024

# Some servers put a charset or the like in Content-Encoding, and clients pass over it.
_NO_CODING = ("", "identity", "chunked", "aws-chunked", "none", "binary", "utf-8", "utf8")
_KNOWN = frozenset({"gzip", "deflate"})
_MAX_CODINGS = 3

# Takes each piece of a body and then an empty one, and gives what they hold.
Decoder = Callable[[bytes], Iterator[bytes]]


class Undecodable(ConnectionError):
    """A body is in a coding that the gateway does not know, or is not what its coding says."""


def named(*headers: str) -> list[str]:
    """The codings that these values list, in the order in which they were applied."""
    names = (name.strip().lower() for value in headers if value for name in value.split(","))
    return [name.removeprefix("x-") for name in names if name not in _NO_CODING]


def are_known(codings: list[str]) -> bool:
    return len(codings) <= _MAX_CODINGS and _KNOWN.issuperset(codings)


def decoder(codings: list[str]) -> Decoder:
    return partial(_through, [_Zlib() for _ in codings]) if are_known(codings) else _refuse


def _through(layers: Sequence[Decoder], piece: bytes) -> Iterator[bytes]:
    """It yields after each step of work, even one that gave nothing."""
    *inner, outer = layers
    for plain in outer(piece):
        yield from _through(inner, plain) if inner and plain else (plain,)
    if inner and not piece:
        yield from _through(inner, b"")


def _refuse(piece: bytes) -> Iterator[bytes]:
    if piece:
        raise Undecodable
    return iter(())


class _Zlib:
    """gzip of any number of members, and deflate with or without its wrapper."""

    def __init__(self) -> None:
        self._stream: zlib._Decompress | None = None

    def __call__(self, piece: bytes) -> Iterator[bytes]:
        if not piece and self._stream is not None and not self._stream.eof:
            raise Undecodable
        full = False
        while piece or full:
            if self._stream is None or self._stream.eof:
                if self._stream is not None and not (piece := piece.lstrip(b"\0")):
                    return  # padding
                wrapped = piece[0] == 0x1F or piece[0] & 0x0F == zlib.DEFLATED
                self._stream = zlib.decompressobj(zlib.MAX_WBITS + 32 if wrapped else -15)
            try:
                plain = self._stream.decompress(piece, PIECE_BYTES)
            except zlib.error:
                raise Undecodable from None
            yield plain
            full = len(plain) == PIECE_BYTES and not self._stream.eof
            piece = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
