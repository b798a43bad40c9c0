"""Reading a socket in small pieces, so that a connection that is paused holds little.

The event loop would read 256 KiB at once, which is too much for each of some thousands.
"""

import asyncio

READ_BYTES = 16 * 1024


def limit(transport: asyncio.Transport) -> None:
    protocol = transport.get_protocol()
    if isinstance(protocol, asyncio.Protocol):
        transport.set_protocol(_SmallReads(protocol))


class _SmallReads(asyncio.BufferedProtocol):
    def __init__(self, inner: asyncio.Protocol) -> None:
        self._inner, self._buffer = inner, bytearray()

    def get_buffer(self, sizehint: int) -> bytearray:
        self._buffer = bytearray(READ_BYTES)
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data, self._buffer = bytes(memoryview(self._buffer)[:nbytes]), bytearray()
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
