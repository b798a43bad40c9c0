"""The `[policy]` and `[oidc.*]` sections."""

import ipaddress
import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, model_validator

from gateway.config.values import (
    ONE_OR_MORE,
    File,
    HeaderName,
    HeaderValue,
    InvalidSetting,
    Seconds,
    SecondsOrZero,
    Section,
    checked_by,
)

# Public-key algorithms only. With HS256, whoever can check a token can also make one.
Algorithm = Literal[
    "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"
]


def _web_address(url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write a URL that starts with http:// or https://")
    if parts.username or parts.fragment or not url.isprintable() or " " in url:
        raise ValueError("a URL here has no user name, no # and no spaces")


def source_of_keys(url: str) -> None:
    """Whoever can alter what this address serves can pass for any caller. Raises ValueError."""
    _web_address(url)
    parts = urlsplit(url)
    try:
        local = ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        local = parts.hostname == "localhost"
    if parts.scheme == "http" and not local:
        raise ValueError("keys are fetched over https://, except from this machine")


def _scope(name: str) -> None:
    if not re.fullmatch(r"[!#-\[\]-~]+", name):
        raise ValueError("a scope has no spaces, quotes or backslashes; list each by itself")


def _caller_claim(name: str) -> None:
    if name == "sub" or not re.fullmatch(r"[!-~]+", name):
        raise ValueError('name the claim that holds the agent, such as "act.sub" or "azp"')


def _zone(name: str) -> None:
    try:
        if name != "UTC":  # which needs no zone files
            ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            "not a time zone that this system knows; write one such as Europe/Berlin, and "
            "install tzdata if that fails too"
        ) from None


class OpaServer(Section):
    url: Annotated[str, checked_by(_web_address)]
    headers: dict[HeaderName, HeaderValue] = Field(default={}, repr=False)
    ca_file: File | None = None

    @model_validator(mode="after")
    def _check_base(self) -> Self:
        parts = urlsplit(self.url)
        if parts.query or "/v1/" in f"{parts.path}/":
            raise InvalidSetting("url", fix="write the server's address alone, without /v1/...")
        return self


class Policy(Section):
    # A revocation waits for decisions under way, so the ceiling bounds it.
    timeout_seconds: Annotated[Seconds, Field(le=4)] = 2
    timezone: Annotated[str, checked_by(_zone)] = "UTC"
    opa: OpaServer | None = None


class Issuer(Section):
    issuer: Annotated[str, Field(min_length=1)]
    audience: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...],
        ONE_OR_MORE,
        Field(min_length=1),
    ]
    caller_claim: Annotated[str, checked_by(_caller_claim)] | None = None
    jwks_url: Annotated[str, checked_by(source_of_keys)] | None = None
    algorithms: Annotated[tuple[Algorithm, ...], Field(min_length=1)] = ("RS256", "ES256")
    ca_file: File | None = None
    token_file: File | None = None
    scopes: Annotated[tuple[Annotated[str, checked_by(_scope)], ...], ONE_OR_MORE] = ()
    leeway_seconds: Annotated[SecondsOrZero, Field(le=300)] = 30
    refresh_seconds: Seconds = 300
    # A token that no known key verifies waits for the next fetch, so this stays short.
    refetch_seconds: Annotated[Seconds, Field(le=10)] = 2
    max_key_age_seconds: Seconds = 6 * 3600

    @property
    def is_public(self) -> bool:
        """Whether a client that has no token yet could read its discovery document."""
        return self.token_file is None and self.issuer.startswith(("https://", "http://"))

    def read_token(self) -> str | None:
        """Anew each time, since Kubernetes replaces the file. Raises ValueError."""
        if self.token_file is None:
            return None
        try:
            token = self.token_file.read_bytes().strip()
        except OSError as error:
            raise ValueError(f"{self.token_file} cannot be read: {error.strerror}") from None
        if not re.fullmatch(rb"[!-~]+", token):
            raise ValueError(f"{self.token_file} does not hold a token, alone on one line")
        return token.decode()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_key_age_seconds < self.refresh_seconds:
            raise InvalidSetting("max_key_age_seconds", fix="it must be at least refresh_seconds")
        try:
            source_of_keys(self.jwks_url or self.issuer)
        except ValueError as error:
            raise InvalidSetting("issuer", fix=f"{error}; or set jwks_url") from None
        return self
