"""What the `[tools.*]` sections of the kinds "http" and "mcp" share."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import Field, PrivateAttr, model_validator

from gateway.config.auth import Auth, OAuth2, check_address
from gateway.config.credentials import Credentials, Given, find
from gateway.config.operations import (
    ModeSetting,
    Operation,
    RecoverySettings,
)
from gateway.config.outcomes import RuleSettings
from gateway.config.proxy import ProxyUrl
from gateway.config.secret_files import Contents, SecretFile, SecretHeader
from gateway.config.tools import BaseTool
from gateway.config.values import (
    File,
    HeaderName,
    InvalidSetting,
    SecondsOrZero,
    checked_by,
)
from gateway.model import schedule, users
from gateway.model.call import Call
from gateway.model.effect import (
    FINGERPRINT_VERSION,
    MCP_MATCH,
    Binding,
    Effect,
    Recovery,
    Rules,
    Terms,
)
from gateway.model.problems import Code, Problem
from gateway.model.request import header_names


def _check_url(url: str) -> None:
    check_address(url)
    if "@" in urlsplit(url).netloc or "?" in url or "#" in url:
        raise ValueError("a tool's URL has no password and no query; put credentials in `headers`")


Url = Annotated[str, checked_by(_check_url)]


class RemoteTool(BaseTool, RecoverySettings, RuleSettings, ModeSetting):
    """A tool outside the gateway's database."""

    url: Url
    headers: dict[HeaderName, SecretHeader] = Field(default={}, repr=False)
    auth: Auth | None = None
    proxy: ProxyUrl | None = Field(default=None, repr=False)
    ca_file: File | None = None
    client_cert_file: File | None = None
    client_key_file: File | None = None
    key_header: HeaderName = "idempotency-key"
    bind_headers: tuple[HeaderName, ...] = ()
    ignore_headers: tuple[HeaderName, ...] = ()
    # Below the idle timeout of common servers: a connection that closes as we write leaves doubt.
    keepalive_seconds: SecondsOrZero = 1
    # Whether a header or variable of this name holds a credential, where its name misleads.
    redact: dict[str, bool] = {}
    _variables: dict[str, str] = PrivateAttr(default={})

    def note_environment(self, variables: Mapping[str, str]) -> None:
        """What `${...}` read for this tool."""
        self._variables = dict(variables)

    @property
    def secret_files(self) -> set[SecretFile]:
        """Those that are read for each request."""
        of_auth = self.auth.secrets.values() if self.auth else ()
        secrets = (*self.headers.values(), *of_auth, self.proxy)
        return {file for secret in secrets if secret for file in secret.files}

    def with_contents(self, contents: Contents) -> Self:
        """As it would be if its files had held this at the start. Raises `BadSecretFile`."""
        headers = {name: value.filled(contents) for name, value in self.headers.items()}
        proxy, auth = self.proxy and self.proxy.filled(contents), self.auth
        if auth is not None:
            filled = {name: value.filled(contents) for name, value in auth.secrets.items()}
            auth = auth.model_copy(update=filled)
        tool = self.model_copy(update={"headers": headers, "proxy": proxy, "auth": auth})
        tool.note_environment(self._variables | {f.name: text for f, text in contents.items()})
        return tool

    def check_redact(self) -> None:
        names = (*self._variables, *(each.name for each in self._given()))
        known = {name.lower() for name in names}
        for name in self.redact:
            if name.lower() not in known:
                fix = "the tool has no header, `env` entry, option or ${VARIABLE} of this name"
                raise InvalidSetting("redact", name, fix=fix)

    @property
    def credentials(self) -> Credentials:
        declared = {name.lower(): value for name, value in self.redact.items()}
        return find(self._given(), self._variables, declared)

    @cached_property
    def user_headers(self) -> tuple[str, ...]:
        """Those that name the call's user."""
        return tuple(name for name, value in self.headers.items() if users.PLACEHOLDER in value)

    def check_call(self, call: Call) -> None:
        if self.user_headers and call.identity.user_id is None:
            raise Problem(
                Code.DENIED,
                f"The tool {call.tool} is told which user each call is for, and this token names "
                "none. Send the JWT that your agent has for its user.",
            )

    def acts_as_another(self, stored: Call) -> bool:
        return header_names.has_acting_header(stored.request, self.terms[None].binding.headers)

    def rules_of(self, operation: str | None) -> Rules:
        """As they are configured today."""
        rules = self.terms_for(operation, None).rules
        assert rules is not None
        return rules

    def rules_for(self, effect: Effect) -> Rules:
        """Those that it was accepted under. One that is older than rules gets today's."""
        return effect.terms.rules or self.rules_of(effect.operation)

    def _rules(self, operation: Operation | None, recovery: Recovery) -> Rules:
        return Rules(
            self.stated_rules
            | (operation.stated_rules if isinstance(operation, RuleSettings) else {})
        )

    def _given(self) -> Iterator[Given]:
        if urlsplit(self.url).path.strip("/"):
            yield Given("url", "", self.url)
        for name, value in self.headers.items():
            yield Given(f"headers.{name}", name, value)
        for name, value in self.auth.secrets.items() if self.auth else ():
            if not name.endswith("_id"):
                yield Given(f"auth.{name}", name, value)
        if self.proxy and "@" in self.proxy:
            yield Given("proxy", "proxy", self.proxy)

    @property
    def _address(self) -> str:
        return f"{self.url.rstrip('/')} {self.key_header}"

    @property
    def _bound_headers(self) -> tuple[str, ...]:
        return self.bind_headers

    @property
    def _ignored_headers(self) -> tuple[str, ...]:
        return self.ignore_headers

    def _terms(self, operation: Operation | None) -> Terms:
        values = self._inherited(RecoverySettings, operation)
        recovery = values["recovery"] = Recovery(values.get("recovery", self.profile.recovery))
        if (probe := values.pop("probe", None)) and recovery is Recovery.PROBE:
            values["probe"] = probe.stored()
        mode = self.mode
        if isinstance(operation, ModeSetting) and "mode" in operation.model_fields_set:
            mode = operation.mode
        values["observed"] = mode == "observe"
        values["rules"] = self._rules(operation, recovery)
        values["destination"] = hashlib.sha256(self._address.encode()).hexdigest()[:16]
        ignored = values["ignore_headers"] = self._ignored_headers
        listed = set(self._bound_headers)
        bound = tuple(sorted(name for name in listed if not header_names.is_listed(name, ignored)))
        ignore = operation.ignore if operation else ()
        return Terms(Binding(FINGERPRINT_VERSION, ignore, bound), **values)

    @model_validator(mode="after")
    def _check_recovery(self) -> Self:
        for name, terms in self.terms.items():
            at = ("operations", name) if name else ()
            window = terms.dedup_window_seconds
            if terms.recovery is Recovery.RESEND:
                if window is None:
                    fix = 'recovery = "resend" needs the time for which the tool remembers a key'
                    raise InvalidSetting(*at, "dedup_window_seconds", fix=fix)
                if schedule.usable_window(window, terms.timeout_seconds) <= 0:
                    fix = "it leaves no time for a re-send; it must well exceed timeout_seconds"
                    raise InvalidSetting(*at, "dedup_window_seconds", fix=fix)
            if terms.recovery is Recovery.RECEIVER and terms.observed:
                fix = "a receiver commits only with a permit, so it cannot be observed"
                raise InvalidSetting(*at, "mode", fix=fix)
            if terms.recovery is Recovery.PROBE and terms.probe is None:
                is_mcp = terms.match == MCP_MATCH
                shape = "tool = ..., arguments = ..." if is_mcp else "request = ..."
                fix = f'recovery = "probe" needs a look-up: probe = {{ {shape}, found = ... }}'
                raise InvalidSetting(*at, "probe", fix=fix)
        return self

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if self.auth and "authorization" in self.headers:
            raise InvalidSetting("headers", "authorization", fix="`auth` sets it; keep one")
        if self.client_key_file and not self.client_cert_file:
            raise InvalidSetting("client_key_file", fix="it goes with client_cert_file")
        urls = [self.url]
        if isinstance(self.auth, OAuth2):
            urls.append(self.auth.token_url)
            if not (self.auth.client_secret or self.client_cert_file):
                fix = "this key is required, unless the issuer goes by client_cert_file"
                raise InvalidSetting("auth", "client_secret", fix=fix)
        if self.client_cert_file and self.url and "https" not in (urlsplit(u).scheme for u in urls):
            raise InvalidSetting("client_cert_file", fix="it needs a url with https://")
        return self

    @model_validator(mode="after")
    def _check_headers(self) -> Self:
        for name in (self.key_header, "content-length", "content-type", "transfer-encoding"):
            if name in self.headers:
                raise InvalidSetting("headers", name, fix="this header belongs to each request")
        for name in self.bind_headers:
            if header_names.is_listed(name, self.ignore_headers):
                raise InvalidSetting(
                    "ignore_headers", fix=f"{name} is in bind_headers too; keep one"
                )
        return self
