"""Requests and answers as people are shown them: every value as it was sent, or marked as masked.

Where a body cannot be read field by field and may hold a masked one, all of it is masked.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from python_multipart.multipart import parse_options_header

from gateway.config.settings import Config
from gateway.masking import untrusted_text
from gateway.masking.rules import MaskRules, trail_of
from gateway.masking.untrusted_text import MASKED, Kind, Piece
from gateway.model.mcp import ENVELOPE_HEADER
from gateway.model.messages import Answer, Headers, Request, header
from gateway.model.problems import Problem
from gateway.model.request import forms, routes
from gateway.tools.responses import readable

SHOWN_BYTES = 128 * 1024

_MAX_INDENT = 20
# A shorter value would be found all over an answer by chance.
MIN_ECHO_LENGTH, MAX_ECHOES = 4, 200
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.?)*+"?|[{}\[\],:]|[^ \t\r\n"{}\[\],:]+', re.DOTALL)
_LITERAL = re.compile(r"true|false|null|-?[0-9][0-9.eE+-]*")
_OPENS_JSON = re.compile(r"[ \t\r\n]*[\[{]")
_ECHO_OR_NOT = re.compile(r"(\0+)|[^\0]+")
_MASKED_TEXT = "A text that names a masked field, and could not be read as JSON, is masked whole."
_NEWLINE: Piece = (Kind.PLAIN, "\n")


@dataclass(slots=True)
class MaskedMessage:
    """A request or an answer."""

    line: list[Piece] = field(default_factory=list)
    query: list[Piece] = field(default_factory=list)
    headers: list[Piece] = field(default_factory=list)
    body: list[Piece] = field(default_factory=list)
    masked: set[str] = field(default_factory=set)  # as the configuration names them
    omissions: list[str] = field(default_factory=list)  # what else is not in view


class Masker:
    """For one effect. Show its request first: what is masked there is masked wherever it recurs.

    Not within the request itself, or a caller could hide an amount by sending it as a password too.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._rules = config, MaskRules(config)
        self._values: set[str] = set()
        self._unread: set[str] = set()  # masked fields whose values could not be collected
        self._echoes: list[str] = []  # folded, the longest first
        self._shown = MaskedMessage()

    def request(self, request: Request, match: str | None) -> MaskedMessage:
        shown = self._shown = MaskedMessage()
        shown.line = [(Kind.NAME, f"{request.method} "), *self._path(request.path or "/", match)]
        shown.query = self._form("query", request.query)
        envelope = tuple(pair for pair in request.headers if pair[0] == ENVELOPE_HEADER)
        others = tuple(pair for pair in request.headers if pair[0] != ENVELOPE_HEADER)
        self._message(Answer(0, others, request.body))
        self._headers(envelope)  # for its masked values
        echoed = {value for value in self._values if len(value) >= MIN_ECHO_LENGTH}
        if len(echoed) > MAX_ECHOES:
            self._unread |= shown.masked
        elif echoed:
            raw = [value.encode(errors="replace") for value in echoed]
            escaped = {json.dumps(value)[1:-1] for value in echoed} | set(map(_escaped, echoed))
            encoded = {f"=?base64?{base64.b64encode(value).decode()}?=" for value in raw}
            spellings = {*echoed, *escaped, *encoded, *map(quote, raw), *map(quote_plus, raw)}
            self._echoes = sorted(set(map(_folded, spellings)), key=len, reverse=True)
        if envelope:  # it hands a server's own state back, which may repeat an argument
            shown.headers += [_NEWLINE, *self._headers(envelope)]
        return shown

    def answer(self, answer: Answer) -> MaskedMessage:
        shown = self._shown = MaskedMessage(line=[(Kind.NAME, str(answer.status))])
        if self._unread:
            self._withhold(self._unread, "The answer may repeat a masked field")
            return shown
        self._message(answer)
        self._unread = set()
        return shown

    def note(self, text: str) -> list[Piece]:
        """What a person wrote about the effect."""
        self._shown = MaskedMessage()
        return self._text(text, Kind.PLAIN, "\n")

    def _path(self, path: str, match: str | None) -> list[Piece]:
        route = routes.route(match) if match and "{" in match else None
        names = iter(route.parameters if route else ())
        hiding, former = [], self._rules.for_former_route(match)
        for segment in route.segments if route else ():
            trails = [trail_of(".", next(names)) for _ in segment.texts[1:]]
            selectors = (self._rules.covering("path", trail) or former for trail in trails)
            hiding.append(next(filter(None, selectors), None))
        parts = re.findall(r"(/*)([^/]+|$)", path)[:-1]
        if not any(hiding):
            return untrusted_text.of(path)
        if len([segment for _, segment in parts if segment]) != len(hiding):
            return [self._hide(next(filter(None, hiding)), [unquote(path)])]
        shown: list[Piece] = []
        for (slashes, text), selector in zip(parts, [*hiding, None], strict=False):
            shown.append((Kind.PLAIN, slashes))
            shown += (
                [self._hide(selector, [unquote(text)])] if selector else untrusted_text.of(text)
            )
        return shown

    def _message(self, message: Answer) -> None:
        self._body(message)
        self._shown.headers = self._headers(message.headers)

    def _body(self, message: Answer) -> None:
        shown = self._shown
        plain = readable(message, max(self._config.limits.max_body_bytes, len(message.body)))
        if not plain.body:
            return
        media_type, options = parse_options_header(header(plain.headers, "content-type").lower())
        body = plain.body
        if media_type == b"multipart/form-data":
            body = self._form_data(plain) or body
        coding = json.detect_encoding(body) if media_type.endswith(b"json") else "utf-8-sig"
        text = body[:SHOWN_BYTES].decode(coding, "backslashreplace")
        cut = len(body) > SHOWN_BYTES
        if cut:
            shown.omissions.append(
                f"Only the first {SHOWN_BYTES:,} of {len(body):,} bytes are shown."
            )
            rest = body[SHOWN_BYTES // 2 :].decode(coding, "replace")
            self._unread |= self._rules.named_in(rest)
        elif not plain.whole:
            shown.omissions.append("Only the start of the body was kept.")
        encoded = header(plain.headers, "content-encoding").lower() not in ("", "identity")
        charset = options.get(b"charset", b"utf-8").decode("latin-1")
        if encoded or "\0" in text:
            shown.omissions.append("The body is not text, and is shown byte by byte.")
            if self._rules.longest:
                self._withhold({"body"}, "The body cannot be searched for masked fields")
                return
        elif charset not in ("utf-8", "utf8", coding) and not text.isascii():
            shown.omissions.append("The body declares another charset, and is shown as UTF-8.")
        if (document := self._json(text, ".", whole=plain.whole and not cut)) is not None:
            shown.body = document
        elif media_type == b"application/x-www-form-urlencoded" and not _OPENS_JSON.match(text):
            shown.body = self._form("body", text)
        elif named := self._rules.named_in(text):
            self._withhold(named, "The body names a masked field, and is neither JSON nor a form")
        else:
            shown.body = self._text(text.replace("\r\n", "\n"), Kind.PLAIN, "\n\t")

    def _headers(self, headers: Headers) -> list[Piece]:
        lines: list[Piece] = []
        hiding = bool(self._shown.masked or self._unread)
        for name, value in headers:
            lines += [*untrusted_text.of(name, Kind.NAME), (Kind.PLAIN, ": ")]
            if name in self._config.console.mask_headers:
                lines.append(self._hide(f"the header {name}", [value, *value.split()[-1:]]))
            elif hiding and name.startswith("mcp-param-"):
                # It repeats an argument, and only the server knows which.
                lines.append(self._hide(f"the header {name}", []))
            else:  # an MCP call's `_meta` and answers are JSON in a header
                lines += self._inner(value, ".") or self._text(value, Kind.PLAIN)
            lines.append(_NEWLINE)
        return lines[:-1]

    def _form(self, source: str, text: str) -> list[Piece]:
        """Decoded, one field a line, in the order sent."""
        lines: list[Piece] = []
        for pair in filter(None, text.split("&")):
            name, _, value = (
                unquote_plus(part, errors="backslashreplace") for part in pair.partition("=")
            )
            lines += [*self._text(name, Kind.NAME), (Kind.PLAIN, " = ")]
            if selector := self._rules.covering(source, trail_of(".", name)):
                lines.append(self._hide(selector, [value]))
            else:
                lines += self._inner(value, trail_of(".", name)) or self._text(value, Kind.VALUE)
            lines.append(_NEWLINE)
        return lines[:-1]

    def _form_data(self, message: Answer) -> bytes | None:
        """The fields of a multipart form as the policy reads them, in JSON."""
        _, options = parse_options_header(header(message.headers, "content-type"))
        nesting = self._config.limits.max_nesting
        try:
            parsed = forms.parse_form_data(message.body, options.get(b"boundary", b""), nesting)
        except Problem:
            return None
        document = json.dumps(forms.with_texts(parsed), ensure_ascii=False).encode()
        if b'"sha256": "' in document:
            self._shown.omissions.append("A file is shown by its size and digest, not its content.")
        return document

    def _json(
        self, text: str, trail: str, *, whole: bool, inner: bool = False
    ) -> list[Piece] | None:
        """Indented, with numbers as they were written. None where it is not JSON, or its start."""
        if not _OPENS_JSON.match(text) or not _is_json(text, tokens := _TOKEN.findall(text), whole):
            return None
        shown: list[Piece] = []
        trails, stream = [trail], zip(tokens, [*tokens[1:], ""], strict=True)

        def new_line() -> str:
            return " " if inner else "\n" + "  " * min(len(trails) - 1, _MAX_INDENT)

        for token, following in stream:
            if token + following in ("{}", "[]"):
                shown.append((Kind.PLAIN, token + next(stream)[0]))
            elif token in "{[":
                trails.append(trail)
                shown.append((Kind.PLAIN, token + new_line()))
            elif token in "}]":
                del trails[max(len(trails) - 1, 1) :]
                shown.append((Kind.PLAIN, new_line() + token))
            elif token == ",":
                trail = trails[-1]
                shown.append((Kind.PLAIN, token + new_line()))
            elif token[0] != '"':
                shown += self._text(token, Kind.VALUE)
            elif following != ":":
                value = _string(token)
                nested = self._inner(value, trail, inner)
                shown += _quoted(nested) if nested else self._string(value, Kind.VALUE)
            else:
                next(stream)
                trail = trail_of(trails[-1][-self._rules.longest - 1 :], _string(token))
                shown += [*self._string(_string(token), Kind.NAME), (Kind.PLAIN, ": ")]
                if selector := self._rules.covering("body", trail):
                    shown.append(self._hide(selector, _values(stream)))
        return shown

    def _inner(self, value: str, trail: str, too_deep: bool = False) -> list[Piece] | None:
        """JSON within a value, as in an MCP tool's result. None where nothing in it is masked."""
        if not self._rules.longest or not _OPENS_JSON.match(value):
            return None
        document = None if too_deep else self._json(value, trail, whole=False, inner=True)
        if document is not None:
            return document if MASKED in document else None
        if not (named := self._rules.named_in(value)):
            return None
        self._unread |= named
        if _MASKED_TEXT not in self._shown.omissions:
            self._shown.omissions.append(_MASKED_TEXT)
        return [self._hide(f"a text that names {min(named)}", [value])]

    def _string(self, value: str, kind: Kind) -> list[Piece]:
        return _quoted(self._text(_escaped(value), kind), kind)

    def _text(self, text: str, kind: Kind, layout: str = "") -> list[Piece]:
        # One search for each value. A pattern of them all can hold the interpreter for a minute.
        folded = marked = _folded(text) if self._echoes else text
        for echo in self._echoes:
            if echo in marked:
                marked = marked.replace(echo, "\0" * len(echo))
        if marked == folded:
            return untrusted_text.of(text, kind, layout)
        self._shown.masked.add("values masked in the request")
        shown: list[Piece] = []
        for run in _ECHO_OR_NOT.finditer(marked):
            shown += (
                [MASKED]
                if run[1]
                else untrusted_text.of(text[run.start() : run.end()], kind, layout)
            )
        return shown

    def _hide(self, selector: str, values: Iterable[str]) -> Piece:
        self._shown.masked.add(selector)
        self._values.update(values)
        return MASKED

    def _withhold(self, selectors: set[str], cause: str) -> None:
        self._unread = self._unread | selectors
        self._shown.body = [MASKED]
        self._shown.masked |= selectors
        self._shown.omissions.append(f"{cause}, so all of it is masked.")


def _folded(text: str) -> str:
    """In one letter case and with no NUL, each character in its place."""
    return text.replace("\u0130", "i").lower().replace("\u03c2", "\u03c3").replace("\0", "\1")


def _is_json(text: str, tokens: Sequence[str], whole: bool) -> bool:
    if not whole:
        return all(each[0] in '"{}[],:' or _LITERAL.fullmatch(each) for each in tokens[:-1])
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _string(token: str) -> str:
    """The last one of a body that was cut may be open, even within an escape."""
    for ending in (token, token + '"', token.rpartition("\\")[0] + '"'):
        with suppress(ValueError):
            return str(json.loads(ending, strict=False))
    return token


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"')


def _values(stream: Iterator[tuple[str, str]]) -> Iterator[str]:
    """Take one value from the stream, and give the strings and numbers in it."""
    depth = 0
    for token, following in stream:
        depth += (token in "{[") - (token in "}]")
        if token[0] == '"' and following != ":":
            yield _string(token)
        elif token[0] in "-0123456789":
            yield token
        if depth <= 0:
            return


def _quoted(inside: list[Piece], kind: Kind = Kind.VALUE) -> list[Piece]:
    if len(inside) == 1 and inside[0][0] is kind:
        return [(kind, f'"{inside[0][1]}"')]
    return [(kind, '"'), *inside, (kind, '"')]
