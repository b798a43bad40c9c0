"""/metrics, and who may read it."""

import hashlib
import hmac
import ipaddress
from importlib.metadata import version

from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.config.telemetry import Telemetry
from gateway.engine.gauges import Gauges
from gateway.model.messages import Answer
from gateway.model.problems import Code, Problem
from gateway.telemetry import metrics
from gateway.web import problems, wire

PATH = b"/metrics"

_FORWARDED = frozenset({b"forwarded", b"x-forwarded-for", b"x-real-ip", b"via"})


def route(settings: Telemetry, gauges: Gauges) -> ASGIApp:
    build: metrics.Readings = {metrics.BUILD: {(version("effect-gateway"),): 1}}

    async def scrape(scope: Scope, receive: Receive, send: Send) -> None:
        from gateway.telemetry import exposition  # a gateway that nobody scrapes does without it

        try:
            _let_in(scope, settings.metrics_token)
            body = exposition.render(build | await gauges.read())
            answer = Answer(200, (("content-type", exposition.MEDIA_TYPE),), body)
        except Problem as problem:
            answer = problems.answer(problem)
        await wire.send_whole(send, answer)

    return scrape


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
