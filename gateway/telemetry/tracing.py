"""Whether tracing is on. The SDK is imported only where the environment asks for it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from gateway.model.errors import GatewayError

if TYPE_CHECKING:
    from gateway.telemetry.spans import Tracer

tracer: "Tracer | None" = None
actions: set[str] = set()  # those that may name a span

_PROTOCOL = "http/protobuf"


def name_for(tool: str, action: str | None) -> str:
    """An MCP client can make up any action, and a backend keeps a series for each span's name."""
    return action if action in actions else tool


def exporters() -> set[str]:
    """Those that the OTEL_* variables ask for. Raises where they ask for what there is not."""
    if _variable("OTEL_SDK_DISABLED").lower() == "true":
        return set()
    where, endpoint = _otlp("ENDPOINT")
    named = _variable("OTEL_TRACES_EXPORTER").lower() or ("otlp" if endpoint else "none")
    chosen = {name.strip() for name in named.split(",")} - {"none", ""}
    if not chosen <= {"otlp", "console"}:
        raise GatewayError("OTEL_TRACES_EXPORTER: write otlp, console or none.")
    if "otlp" in chosen:
        variable, protocol = _otlp("PROTOCOL")
        if protocol.lower() not in ("", _PROTOCOL):
            raise GatewayError(
                f"{variable}: traces are sent as {_PROTOCOL} only. Set it so, with the "
                "collector's HTTP port, usually 4318."
            )
        if endpoint and not _is_url(endpoint):
            raise GatewayError(f"{where}: write a URL such as http://collector:4318.")
    return chosen


@contextmanager
def started() -> Iterator[None]:
    """It starts a thread, so enter it after any fork."""
    global tracer
    if chosen := exporters():
        from gateway.telemetry.spans import Tracer

        tracer = Tracer(chosen)
    try:
        yield
    finally:
        if tracer is not None:
            tracer.close()


def _otlp(setting: str) -> tuple[str, str]:
    """The variable that counts for traces, and its value."""
    own, shared = f"OTEL_EXPORTER_OTLP_TRACES_{setting}", f"OTEL_EXPORTER_OTLP_{setting}"
    name = own if _variable(own) else shared
    return name, _variable(name)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
