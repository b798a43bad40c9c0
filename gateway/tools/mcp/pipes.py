"""A stdio server's process, and its three pipes. The SDK's would hold a line of any length."""

import asyncio
import contextvars
import logging
import os
import signal
import time
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from mcp.client.stdio import get_default_environment

from gateway.config.mcp import McpTool
from gateway.tools.redaction import Redactor, Stream

log = logging.getLogger(__name__)

_PIECE_BYTES = 64 * 1024
_GRACE_SECONDS = 2
_POLL_SECONDS = 0.01
_LOG_LINE_BYTES = 2000
# Enough for a few tracebacks at once, and too little to fill a disk.
_LOG_LINES, _LOG_PERIOD_SECONDS = 500, 10


class Pipes:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._input, self._output = process.stdin, process.stdout

    async def write(self, line: bytes) -> None:
        """Raises ConnectionError."""
        if self._input.is_closing():
            raise ConnectionResetError
        self._input.write(line + b"\n")
        await self._input.drain()

    async def read(self, lines: "Lines", pause: asyncio.Lock) -> None:
        """Until the server closes its output. Nothing is read while another holds `pause`."""
        while piece := await self._output.read(_PIECE_BYTES):
            async with pause:
                lines.feed(piece)
            await asyncio.sleep(0)  # a read of what is buffered does not wait


class Lines:
    """Splits bytes into lines. Of a longer one than `max_bytes`, only the two ends are kept."""

    def __init__(
        self,
        max_bytes: int,
        whole: Callable[[bytes], object],
        too_long: Callable[[bytes, bytes], object],
    ) -> None:
        self._max_bytes, self._whole, self._too_long = max_bytes, whole, too_long
        self._line = bytearray()
        self._start: bytes | None = None

    def feed(self, piece: bytes) -> None:
        *ended, unended = piece.split(b"\n")
        for part in ended:
            self._add(part)
            line, start = bytes(self._line), self._start
            self._line, self._start = bytearray(), None
            if start is not None:
                self._too_long(start, line)
            elif line.strip():
                self._whole(line)
        self._add(unended)

    def _add(self, part: bytes) -> None:
        self._line += part
        if self._start is None and len(self._line) > self._max_bytes:
            self._start = bytes(self._line[:_LOG_LINE_BYTES])
        if self._start is not None:
            self._line = self._line[-_LOG_LINE_BYTES:]


@asynccontextmanager
async def started(name: str, tool: McpTool, redactor: Redactor) -> AsyncIterator[Pipes]:
    """Raises OSError."""
    process = await asyncio.create_subprocess_exec(
        *tool.command,
        env=get_default_environment() | tool.env,
        cwd=tool.cwd,
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        start_new_session=True,
    )
    assert process.stderr
    # Its lines belong to no call, not even to the one that started it.
    logging_task = asyncio.create_task(
        _ErrorLog(name).follow(process.stderr, redactor), context=contextvars.Context()
    )
    try:
        yield Pipes(process)
    finally:
        await asyncio.shield(_end(process, logging_task))


async def _end(process: asyncio.subprocess.Process, logging_task: asyncio.Task[None]) -> None:
    """As the protocol says: close its input, then SIGTERM, then SIGKILL."""
    assert process.stdin and process.stdout
    discarding = asyncio.create_task(_discard(process.stdout))
    process.stdin.close()
    # `wait` would also wait for a child that has inherited the pipes.
    if not await _soon(lambda: process.returncode is not None):
        signal_group = partial(_signal_group, process.pid)
        signal_group(signal.SIGTERM)
        if not await _soon(lambda: not signal_group(0)):
            signal_group(signal.SIGKILL)
            await _soon(lambda: process.returncode is not None)
    await asyncio.wait([logging_task], timeout=_GRACE_SECONDS)
    logging_task.cancel()
    discarding.cancel()
    with suppress(PermissionError):
        process._transport.close()  # type: ignore[attr-defined]  # nothing public closes its pipes


async def _discard(output: asyncio.StreamReader) -> None:
    """A server that cannot write would never come to read the end of its input."""
    while await output.read(_PIECE_BYTES):
        pass


async def _soon(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _GRACE_SECONDS
    while not (met := condition()) and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
    return met


def _signal_group(leader: int, number: int) -> bool:
    try:
        os.killpg(leader, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class _ErrorLog:
    """Makes a record of each line of a server's standard error."""

    def __init__(self, name: str) -> None:
        self._name, self._period_ends, self._count = name, 0.0, 0

    async def follow(self, errors: asyncio.StreamReader, redactor: Redactor) -> None:
        stream = Stream(redactor)
        lines = Lines(_LOG_LINE_BYTES, self._note, lambda start, _: self._note(start + b" [cut]"))
        while piece := await errors.read(_PIECE_BYTES):
            lines.feed(stream.feed(piece))
            await asyncio.sleep(0)
        lines.feed(stream.feed(b"") + b"\n")

    def _note(self, line: bytes) -> None:
        if (now := time.monotonic()) >= self._period_ends:
            self._period_ends, self._count = now + _LOG_PERIOD_SECONDS, 0
        self._count += 1
        if self._count <= _LOG_LINES:
            log.info("tool %s wrote: %s", self._name, line.rstrip().decode(errors="replace"))
        elif self._count == _LOG_LINES + 1:
            text = "tool %s writes over %d lines in %d seconds; the others are left out"
            log.warning(text, self._name, _LOG_LINES, _LOG_PERIOD_SECONDS)
