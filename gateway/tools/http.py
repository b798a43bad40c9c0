"""Calling an HTTP tool, and reading what its answer proves."""

import asyncio
import logging
import time
from collections.abc import Callable

import aiohttp
from msgspec.structs import replace

from effect_client.tickets import MARK_HEADER
from gateway.config.tools import HttpTool
from gateway.model.effect import Effect
from gateway.model.messages import Answer, Request, Tap, header
from gateway.model.outcomes import NOT_SENT, Outcome
from gateway.model.problems import Code, Problem
from gateway.model.states import Grounds, State
from gateway.tools import headers, streams, transport
from gateway.tools.replies import Rest, Sent, is_gzip, once, readable

log = logging.getLogger(__name__)

# Only a coding that we can read: for replay to any client, and to look for secrets.
_PLAIN, _GZIP = ("accept-encoding", "identity"), ("accept-encoding", "gzip")
# Of a read that failed, this much is searched for the tool's credential.
_ERROR_PAGE_BYTES = 1024 * 1024


class HttpCarrier:
    def __init__(self, name: str, tool: HttpTool, max_answer_bytes: int) -> None:
        self._name, self.tool, self._max_answer_bytes = name, tool, max_answer_bytes
        self._line = transport.Line(tool)
        self._secrets = headers.spellings(tool.secrets)
        self._states = _states(tool)

    async def close(self) -> None:
        await self._line.close()

    async def send(
        self,
        request: Request,
        effect: Effect,
        deadline: float,
        may_send: Callable[[], bool],
        tap: Tap | None = None,
    ) -> Sent:
        """Make one attempt, which ends by `deadline` on the monotonic clock."""
        assert effect.upstream_key is not None
        added = ((self.tool.key_header, effect.upstream_key), ("effect-id", effect.id), _PLAIN)
        passage = transport.Passage(lambda: time.monotonic() < deadline and may_send())
        response, chunks = None, list[bytes]()
        try:
            async with transport.until(deadline):
                response = await self._line.open(request, added, passage)
                if streams.is_model(self.tool.profile):
                    answer, rest = await self._receive_from_model(response, effect, tap, chunks)
                else:
                    answer, rest = await self._receive(response, self._max_answer_bytes, chunks)
        except transport.Withheld:
            return Sent(NOT_SENT)
        except transport.FAULTS as error:
            seen = None if response is None else self._redacted(_answer(response, chunks, False))
            return Sent(replace(lost(self._name, error, passage), answer=seen))
        state = self._states.get(answer.status, State.IN_DOUBT)
        if answer.status >= 300 or state is not State.SUCCEEDED:
            answer = self._redacted(answer)
        if 300 <= answer.status < 400 and answer.status not in (302, 303):
            answer = headers.without_redirect(answer)
        marker = self.tool.replay_header
        replayed = (
            marker is not None and response.head.headers.get(marker, "false").lower() != "false"
        )
        outcome = Outcome(state, Grounds.TOOL_ANSWERED, answer, replayed=replayed)
        return Sent(outcome, rest, response.head.headers.get(MARK_HEADER))

    async def read(self, request: Request, timeout_seconds: float) -> tuple[Answer, Rest | None]:
        """The head of a read's answer, with its body left to stream."""
        passage = transport.Passage()
        try:
            async with asyncio.timeout(timeout_seconds):
                gzip = headers.accepts_gzip(header(request.headers, "accept-encoding"))
                response = await self._line.open(request, (_GZIP if gzip else _PLAIN,), passage)
                failed = response.head.code >= 300
                answer, rest = await self._receive(
                    response, _ERROR_PAGE_BYTES if failed else -1, []
                )
        except transport.FAULTS as error:
            detail = f"{lost(self._name, error, passage).note} Try again."
            raise Problem(Code.TOOL_UNREACHABLE, detail) from None
        if not 200 <= answer.status < 600:
            response.close()
            raise Problem(
                Code.TOOL_UNREACHABLE, f"The tool answered with the status {answer.status}."
            )
        if failed:
            return self._redacted(answer), rest
        if declared := response.head.headers.get("content-length"):
            length = ("content-length", declared)
            answer = Answer(answer.status, (*answer.headers, length), answer.body, answer.whole)
        return answer, rest

    async def look_up(self, request: Request, timeout_seconds: float) -> Answer | None:
        passage = transport.Passage()
        try:
            async with asyncio.timeout(timeout_seconds):
                response = await self._line.open(request, (_PLAIN,), passage)
                answer, rest = await self._receive(response, self._max_answer_bytes, [])
        except transport.FAULTS as error:
            lost(self._name, error, passage)
            return None
        if rest is not None:
            rest.close()
        answer = readable(answer, self._max_answer_bytes)
        return answer if answer.status == 200 else self._redacted(answer)

    async def _receive(
        self, response: transport.Response, max_bytes: int, chunks: list[bytes]
    ) -> tuple[Answer, Rest | None]:
        """Read into `chunks` until the body ends or passes `max_bytes`."""
        size = 0
        try:
            while size <= max_bytes and (chunk := await response.body.readany()):
                chunks.append(chunk)
                size += len(chunk)
                if response.body.at_eof():
                    break
        except BaseException:
            response.close()
            raise
        whole = size <= max_bytes
        answer = _answer(response, chunks, whole)
        if whole:
            response.close()
        return answer, None if whole else Rest(response.body.iter_any(), response.close)

    async def _receive_from_model(
        self, response: transport.Response, effect: Effect, tap: Tap | None, chunks: list[bytes]
    ) -> tuple[Answer, Rest | None]:
        """A stream is read to its end, whatever its size, and counts only if that end came."""
        head, max_bytes = _answer(response, [], False), self._max_answer_bytes
        if not streams.is_stream(head.status, head.headers):
            return await self._receive(response, max_bytes, chunks)
        events, size = streams.Events(self.tool.profile), 0
        if is_gzip(head):  # though it was not asked for
            answer, rest = await self._receive(response, max_bytes, chunks)
            if rest is not None:
                rest.close()
            if not (plain := readable(answer, max_bytes)).whole:
                raise streams.Unfinished
            events.feed(plain.body)
            events.finish()
            return answer, None
        marks = {"effect-id": effect.id, "effect-state": effect.state}
        marked = (*head.headers, *marks.items(), ("effect-attempt", str(effect.attempt)))
        try:
            while chunk := await response.body.readany():
                if size <= max_bytes:
                    chunks.append(chunk)
                size += len(chunk)
                if (piece := events.feed(chunk)) and tap:
                    tap(Answer(head.status, marked, piece, whole=False))
                if len(events.held) > max_bytes:
                    raise streams.Unfinished
            events.finish()
        except BaseException:
            if tap and size > len(events.held):
                tap(streams.BROKEN)
            raise
        finally:
            response.close()
        whole = size <= max_bytes
        rest = None if whole else Rest(once(bytes(events.held)), lambda: None)
        return _answer(response, chunks, whole), rest

    def _redacted(self, answer: Answer) -> Answer:
        if self._secrets and answer.whole and is_gzip(answer):
            plain = readable(answer, self._max_answer_bytes)
            answer = plain if plain.whole else answer
        return headers.redacted(answer, self._secrets)


def lost(name: str, error: BaseException, passage: transport.Passage) -> Outcome:
    # Once connected, aiohttp's messages can quote the request's headers: they are not shown.
    if not passage.connected:
        cause = _connection_fault(error)
        log.warning("no connection to tool %s: %s", name, cause)
        note = f"The gateway could not connect to the tool {name}: {cause}."
        return Outcome(State.RELEASED, Grounds.NO_CONNECTION, note=note)
    log.warning("no answer from tool %s: %s", name, type(error).__name__)
    if isinstance(error, TimeoutError):
        note = f"The tool {name} did not answer in time."
        return Outcome(State.IN_DOUBT, Grounds.TIMEOUT, note=note)
    note = f"The connection to the tool {name} was lost."
    if isinstance(error, transport.Unusable):
        note = f"The tool {name} gave no usable answer: {error}."
    return Outcome(State.IN_DOUBT, Grounds.CONNECTION_LOST, note=note)


def _states(tool: HttpTool) -> dict[int, State]:
    """What each status proves. Any other leaves doubt."""
    states = dict.fromkeys(range(300, 500), State.FAILED)
    states |= dict.fromkeys((*range(200, 300), 302, 303), State.SUCCEEDED)
    states |= dict.fromkeys((401, 403, 408, 425, 429), State.RELEASED)
    if tool.profile == "stripe":
        states[409] = State.IN_DOUBT  # a request with this key is still running there
    for state in (State.SUCCEEDED, State.FAILED, State.RELEASED, State.IN_DOUBT):
        states |= dict.fromkeys(getattr(tool, f"{state}_statuses"), state)
    return states


def _answer(response: transport.Response, chunks: list[bytes], whole: bool) -> Answer:
    return Answer(
        response.head.code, headers.for_caller(response.head.raw_headers), b"".join(chunks), whole
    )


def _connection_fault(error: BaseException) -> str:
    if isinstance(error, transport.Unusable):
        return str(error)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "refused")
        return f"its TLS certificate is not trusted ({reason}); for a private CA, set ca_file"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name was not found"
    if isinstance(error, TimeoutError):
        return "it timed out"
    return "the connection was refused or the host is unreachable"
