"""The `[receipts]`, `[tickets]` and `[webhooks.*]` sections."""

import base64
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from gateway.config.values import (
    ONE_OR_MORE,
    UNSET,
    File,
    InvalidSetting,
    Seconds,
    Section,
    Selectors,
    checked_by,
)
from gateway.model.grant_text import is_caller_name
from gateway.model.receipts import Type

EVERY_GROUP = "*"

_MIN_SECRET_BYTES = 24  # the least that Standard Webhooks allows
MAX_FIELDS = 20  # with more, a message could pass Slack's limits


class SigningKey(Section):
    signing_key_file: File | None = None
    signing_key: str | None = Field(default=None, repr=False)

    @model_validator(mode="after")
    def _check_one_key(self) -> Self:
        if self.signing_key and self.signing_key_file:
            raise InvalidSetting("signing_key", fix="give either this or signing_key_file")
        return self


class Receipts(SigningKey):
    # Short enough that a receipt is signed well within a second, even on a busy replica.
    interval_seconds: Annotated[Seconds, Field(ge=0.01, le=60)] = 0.2
    key_secret_file: File | None = None
    key_secret: str | None = Field(default=None, repr=False)

    @model_validator(mode="after")
    def _check_one_secret(self) -> Self:
        if self.key_secret and self.key_secret_file:
            raise InvalidSetting("key_secret", fix="give either this or key_secret_file")
        return self


def _check_url(url: str) -> None:
    parts = urlsplit(url)
    usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    if url != UNSET and not (usable and url.isascii() and url.isprintable() and " " not in url):
        raise ValueError("write a URL such as https://hooks.example.com/effects")


def _check_secret(secret: str) -> None:
    try:
        length = len(base64.b64decode(secret.removeprefix("whsec_"), validate=True))
    except ValueError:
        length = 0
    if secret != UNSET and length < _MIN_SECRET_BYTES:
        raise ValueError(
            f"a secret is whsec_ and at least {_MIN_SECRET_BYTES} random bytes in base64; make "
            'one with: echo "whsec_$(openssl rand -base64 32)"'
        )


def _check_group(name: str) -> None:
    if name != EVERY_GROUP and not is_caller_name(name):
        raise ValueError(
            "name one group of approvers, in letters, digits and _ . @ -, or * for all"
        )


_Secret = Annotated[str, AfterValidator(str.strip), checked_by(_check_secret)]


class Webhook(Section):
    url: Annotated[str, checked_by(_check_url)] = Field(repr=False)
    format: Literal["receipt", "slack"] = "receipt"
    # Each one signs, so that a secret can be replaced with no gap.
    secret: Annotated[tuple[_Secret, ...], ONE_OR_MORE] = Field(default=(), repr=False)
    types: Annotated[tuple[Type, ...], ONE_OR_MORE] = ()
    approvers: Annotated[str, checked_by(_check_group)] | None = None
    fields: Annotated[Selectors, Field(max_length=MAX_FIELDS)] = ()
    start: Literal["now", "beginning"] = "now"
    details: bool = False
    ca_file: File | None = None
    timeout_seconds: Annotated[Seconds, Field(le=60)] = 15
    backoff_seconds: Seconds = 1
    max_backoff_seconds: Seconds = 300

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if self.format == "receipt" and not self.secret:
            fix = 'give one to sign with, or set format = "slack" for a chat message'
            raise InvalidSetting("secret", fix=fix)
        if self.format == "receipt" and self.fields:
            raise InvalidSetting("fields", fix='only format = "slack" shows a request\'s fields')
        return self
