"""Telemetry at the edge: /metrics, and a span and a count for each call to the HTTP proxy."""

import hashlib
import hmac
import ipaddress
from collections.abc import Awaitable
from importlib.metadata import version

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.config.telemetry import Telemetry
from gateway.engine.gauges import Gauges
from gateway.model.messages import Answer
from gateway.model.problems import Code, Problem
from gateway.telemetry import Served, metrics
from gateway.web import problems, proxy, wire

_METRICS = b"/metrics"
_FORWARDED = frozenset({b"forwarded", b"x-forwarded-for", b"x-real-ip", b"via"})


def around(application: ASGIApp, settings: Telemetry, gauges: Gauges) -> ASGIApp:
    build: metrics.Readings = {metrics.BUILD: {(version("effect-gateway"),): 1}}

    async def scrape(scope: Scope, send: Send) -> None:
        from gateway.telemetry import exposition  # a gateway that nobody scrapes does without it

        try:
            _let_in(scope, settings.metrics_token)
            body = exposition.render(build | await gauges.read())
            answer = Answer(200, (("content-type", exposition.MEDIA_TYPE),), body)
        except Problem as problem:
            answer = problems.answer(problem)
        await wire.send_whole(send, answer)

    async def observed(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["raw_path"]
        if not path.startswith(proxy.PREFIX):
            if path == _METRICS and scope["method"] in ("GET", "HEAD"):
                return await scrape(scope, send)
            return await application(scope, receive, send)

        def watch(message: Message) -> Awaitable[None]:
            if "status" in message:
                served.answered(_result(dict(message["headers"])), message["status"])
            return send(message)

        parent = state = None
        for name, value in scope["headers"]:
            if name == b"traceparent":
                parent = value.decode("latin-1")
                state = ",".join(wire.values(scope, b"tracestate"))
                break
        with Served(path.split(b"/", 3)[2].decode("latin-1"), parent, state) as served:
            return await application(scope, receive, watch)

    return observed


def _result(headers: dict[bytes, bytes]) -> str:
    """By the gateway's own headers, which no tool can forge."""
    if code := headers.get(b"effect-problem"):
        return code.decode()
    if b"idempotent-replayed" in headers:
        return metrics.REPLAYED
    return metrics.ANSWERED if b"effect-id" in headers else metrics.READ


def _let_in(scope: Scope, token: str | None) -> None:
    if token is not None:
        given, wanted = (
            hashlib.sha256(each.encode()).digest() for each in (wire.bearer_token(scope), token)
        )
        if not hmac.compare_digest(given, wanted):
            raise Problem(Code.UNAUTHENTICATED, "/metrics takes telemetry.metrics_token.")
    elif not _is_local(scope):
        raise Problem(
            Code.UNAUTHENTICATED,
            "/metrics answers only this machine until telemetry.metrics_token is set.",
        )


def _is_local(scope: Scope) -> bool:
    if not scope["client"] or _FORWARDED.intersection(dict(scope["headers"])):
        return False
    peer = ipaddress.ip_address(scope["client"][0])
    return (getattr(peer, "ipv4_mapped", None) or peer).is_loopback
