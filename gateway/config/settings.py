"""The whole of gateway.toml."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from gateway.config import addresses
from gateway.config.console import Console
from gateway.config.http import HttpTool
from gateway.config.mcp import McpTool
from gateway.config.policy import Issuer, Policy
from gateway.config.receipts import Receipts, SigningKey, Webhook
from gateway.config.remote import RemoteTool
from gateway.config.runs import Runs
from gateway.config.telemetry import Telemetry
from gateway.config.tools import SqlTool
from gateway.config.values import (
    MIB,
    Count,
    Days,
    File,
    GatewayName,
    InvalidSetting,
    Name,
    Seconds,
    SecondsOrZero,
    Section,
    address,
    checked_by,
)
from gateway.model import users

# Each takes up to 25 connections to the database.
MAX_WORKERS = 64


def _public_url(url: str) -> str:
    """It goes into headers, between quotes and angle brackets."""
    if not re.fullmatch(rf"https?://{addresses.AUTHORITY}(/[\w.~%-]+)*/?", url, re.ASCII):
        raise ValueError("write the URL that callers use, such as https://gateway.example.com")
    return url.rstrip("/")


class Server(Section):
    name: GatewayName | None = None
    listen: Annotated[str, checked_by(address)] = "127.0.0.1:8470"
    public_url: Annotated[str, AfterValidator(_public_url)] | None = None
    database_url: Annotated[str, Field(min_length=1)] | None = Field(default=None, repr=False)
    sql_tools_database_url: Annotated[str, Field(min_length=1)] | None = Field(
        default=None, repr=False
    )
    state_dir: File = Field(default=Path(".effect-gateway"), validate_default=True)
    lease_seconds: Annotated[Seconds, Field(ge=0.5)] = 10
    attach_seconds: SecondsOrZero = 30
    # Twice the default timeout of a tool, so that a call admitted last can finish and settle.
    drain_seconds: SecondsOrZero = 60
    database_timeout_seconds: Seconds = 10
    prepared_statements: bool = True
    retention_days: Days = 30
    workers: Annotated[Count, Field(le=MAX_WORKERS)] = 1
    tls_cert_file: File | None = None
    tls_key_file: File | None = None  # unless the certificate's file holds it
    tls_client_ca_file: File | None = None

    @model_validator(mode="after")
    def _check_companions(self) -> Self:
        if self.tls_cert_file is None and (self.tls_key_file or self.tls_client_ca_file):
            raise InvalidSetting("tls_cert_file", fix="the other TLS settings need a certificate")
        if self.sql_tools_database_url and self.database_url is None:
            fix = "remove it, since the embedded database makes that login itself"
            raise InvalidSetting("sql_tools_database_url", fix=fix)
        return self


class Limits(Section):
    # The ceilings keep a stored message within what one PostgreSQL value can hold.
    max_body_bytes: Annotated[Count, Field(le=256 * MIB)] = 10 * MIB
    max_answer_bytes: Annotated[Count, Field(le=256 * MIB)] = 10 * MIB
    max_nesting: Annotated[Count, Field(le=200)] = 64
    max_header_bytes: Annotated[Count, Field(ge=1024, le=60 * 1024)] = 32 * 1024
    max_requests: Count = 8192
    request_seconds: Seconds = 30
    max_stored_bytes: Annotated[int, Field(gt=0, lt=2**62)] = 1024 * MIB


class Approvals(Section):
    wait_seconds: Seconds = 7 * 24 * 3600
    valid_seconds: Seconds = 3600


def _kind(table: Any) -> str:
    return str(table.get("kind", "http")) if isinstance(table, dict) else "http"


_Tool = Annotated[
    Annotated[HttpTool, Tag("http")]
    | Annotated[SqlTool, Tag("sql")]
    | Annotated[McpTool, Tag("mcp")],
    Discriminator(
        _kind, custom_error_type="kind", custom_error_message='kind is "http", "mcp" or "sql"'
    ),
]


class Config(Section):
    server: Server = Field(default={}, validate_default=True)
    limits: Limits = Limits()
    policy: Policy = Policy()
    oidc: dict[Name, Issuer] = {}
    approvals: Approvals = Approvals()
    runs: Runs = Runs()
    console: Console = Console()
    receipts: Receipts = Receipts()
    telemetry: Telemetry = Telemetry()
    tickets: SigningKey = SigningKey()
    webhooks: dict[Name, Webhook] = {}
    tools: dict[Name, _Tool] = {}

    @property
    def tool_addresses(self) -> dict[str, str]:
        """Of the tools that have a port to themselves."""
        tools = self.tools.items()
        return {name: e.listen for name, e in tools if isinstance(e, HttpTool) and e.listen}

    @property
    def observed_actions(self) -> list[str]:
        return [each for name, tool in self.tools.items() for each in tool.observed_actions(name)]

    @model_validator(mode="after")
    def _check_addresses(self) -> Self:
        own = {f"tools.{name}.listen": each for name, each in self.tool_addresses.items()}
        if found := addresses.conflict({addresses.MAIN: self.server.listen, **own}):
            raise InvalidSetting(*found[0].split("."), fix=found[1])
        return self

    @model_validator(mode="after")
    def _check_issuers(self) -> Self:
        issuers = [each.issuer for each in self.oidc.values()]
        for name, each in self.oidc.items():
            if issuers.count(each.issuer) > 1:
                fix = "it is given twice; list its audiences in one section"
                raise InvalidSetting("oidc", name, "issuer", fix=fix)
        return self

    @model_validator(mode="after")
    def _check_user_headers(self) -> Self:
        has_users = any(each.caller_claim for each in self.oidc.values())
        for name, tool in self.tools.items():
            for header, value in tool.headers.items() if isinstance(tool, RemoteTool) else ():
                if users.PLACEHOLDER in value.lower() and not (
                    has_users and users.PLACEHOLDER in value
                ):
                    fix = "write {user} in lower case, and give an [oidc.NAME] section caller_claim"
                    raise InvalidSetting("tools", name, "headers", header, fix=fix)
        return self

    @model_validator(mode="after")
    def _check_links(self) -> Self:
        for name, hook in self.webhooks.items():
            if hook.format == "slack" and self.server.public_url is None:
                fix = f"webhooks.{name} links to the console, so give the gateway's own URL"
                raise InvalidSetting("server", "public_url", fix=fix)
        return self

    @model_validator(mode="after")
    def _check_buffers(self) -> Self:
        for name, tool in self.tools.items():
            if tool.max_buffered_bytes < self.limits.max_body_bytes:
                fix = "it must be at least limits.max_body_bytes"
                raise InvalidSetting("tools", name, "max_buffered_bytes", fix=fix)
        return self
