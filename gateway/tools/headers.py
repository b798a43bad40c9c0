"""Which headers cross the gateway, in each direction."""

import re
from collections.abc import Iterable
from urllib.parse import quote

from gateway.config.tools import HttpTool, Tool
from gateway.model.messages import Answer, Headers
from gateway.model.problems import invalid, shown

_HOP_BY_HOP = {
    "connection",
    "content-length",
    "http2-settings",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
}
_NOT_FOR_THE_TOOL = _HOP_BY_HOP | {
    "authorization",
    "cookie",
    "expect",
    "forwarded",
    "host",
    "idempotency-key",
    "x-real-ip",
    # With these a tool would run another method or path than the one that policy judged.
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-method",
    "x-original-uri",
    "x-original-url",
    "x-override-url",
    "x-rewrite-url",
}
_NOT_FOR_THE_CALLER = _HOP_BY_HOP | {
    "alt-svc",
    "date",
    "idempotent-replayed",
    "set-cookie",
    "set-cookie2",
    "strict-transport-security",
}
_VIA = ("via", "1.1 effect-gateway")
_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_ACCEPTS_GZIP = re.compile(r"(^|,)\s*(x-gzip|gzip|\*)\s*(,|$|;\s*q=(1|0\.0*[1-9]))", re.IGNORECASE)
_MIN_SECRET_LENGTH = 6

RawHeaders = Iterable[tuple[bytes, bytes]]


def for_tool(raw: RawHeaders, tool: Tool, token: str) -> Headers:
    """The caller's headers that are passed on and stored. ASGI gives names in lower case."""
    headers = []
    for raw_name, raw_value in raw:
        try:
            headers.append((raw_name.decode(), raw_value.decode()))
        except UnicodeDecodeError:
            raise invalid(f"The header {shown(raw_name.decode())} is not ASCII or UTF-8.") from None
    dropped = _named_by_connection(headers)
    if isinstance(tool, HttpTool):
        dropped |= {name.replace("_", "-") for name in (tool.key_header, *tool.headers)}
    kept = []
    for name, value in headers:
        # CGI and its heirs read an underscore as a hyphen.
        plain = name.replace("_", "-")
        if plain in _NOT_FOR_THE_TOOL or plain in dropped or token in value:
            continue
        if plain != name and (plain.startswith("content-") or plain in _bound(tool)):
            continue
        if not plain.startswith(("effect-", "proxy-", "x-forwarded-")):
            kept.append((name, value))
    return (*kept, _VIA)


def for_caller(raw: RawHeaders) -> Headers:
    headers = [(name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in raw]
    dropped = _named_by_connection(headers)
    return tuple(
        (name, value)
        for name, value in headers
        if name not in _NOT_FOR_THE_CALLER
        and name not in dropped
        and not name.startswith(("effect-", "proxy-"))
        and is_valid(name, value)
    )


def is_valid(name: str, value: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not _CONTROL.search(value)


def spellings(secrets: Iterable[str]) -> list[str]:
    """Each secret as an error page might quote it, longest first."""
    found = {
        spelling
        for secret in secrets
        if len(secret) >= _MIN_SECRET_LENGTH
        for spelling in (secret, secret.replace("/", "\\/"), quote(secret, safe=""))
    }
    return sorted(found, key=len, reverse=True)


def without_redirect(answer: Answer) -> Answer:
    """A client would follow it with the same request, straight to the tool, on every replay."""
    renamed = (
        ("effect-location" if name == "location" else name, value) for name, value in answer.headers
    )
    return Answer(answer.status, tuple(renamed), answer.body, answer.whole)


def accepts_gzip(accepted: str) -> bool:
    return _ACCEPTS_GZIP.search(accepted) is not None


def redacted(answer: Answer, secrets: list[str]) -> Answer:
    """Error pages often quote the request, and with it the tool's credential."""
    body, headers = answer.body, answer.headers
    for secret in secrets:
        body = body.replace(secret.encode(), b"[redacted]")
        headers = tuple((name, value.replace(secret, "[redacted]")) for name, value in headers)
    return Answer(answer.status, headers, body, answer.whole)


def _bound(tool: Tool) -> tuple[str, ...]:
    return tool.terms[None].binding.headers


def _named_by_connection(headers: list[tuple[str, str]]) -> set[str]:
    return {
        option.strip().lower()
        for name, value in headers
        if name == "connection"
        for option in value.split(",")
    }
