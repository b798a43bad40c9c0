"""The `[telemetry]` section. Traces are set up by the standard OTEL_* variables instead."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from gateway.config.values import UNSET, HeaderValue, Section

_MIN_TOKEN_LENGTH = 16


def _check_token(token: str) -> str:
    if token != UNSET and (len(token) < _MIN_TOKEN_LENGTH or " " in token):
        raise ValueError(
            f"a token is at least {_MIN_TOKEN_LENGTH} characters with no space; make one with: "
            "openssl rand -hex 32"
        )
    return token


class Telemetry(Section):
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_calls: bool = False
    # Not a caller's token: checking one takes the database, and an outage is when metrics matter.
    metrics_token: Annotated[HeaderValue, AfterValidator(_check_token)] | None = Field(
        default=None, repr=False
    )
