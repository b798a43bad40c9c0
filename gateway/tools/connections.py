"""The one way to a tool over HTTP. Each request gets the credential that is current."""

import logging
import ssl
import time
from collections.abc import Callable
from functools import partial

from gateway.config import tls
from gateway.config.auth import OAuth2, SigV4
from gateway.config.credentials import Credentials
from gateway.config.proxy import Proxy
from gateway.config.remote import RemoteTool
from gateway.config.secret_files import BadSecretFile, Contents
from gateway.model import users
from gateway.model.errors import GatewayError
from gateway.model.messages import Headers, Request
from gateway.model.request.paths import READ_METHODS
from gateway.telemetry.repeats import is_news
from gateway.tools.auth import sigv4
from gateway.tools.auth.interface import Authorizer, Login
from gateway.tools.http_client import HttpClient, NoCredential, Response, SendState, path_at
from gateway.tools.redaction import Redactors

log = logging.getLogger(__name__)

_SEE_THE_LOG = "a file that holds it cannot be used; the gateway's log says why"


class ToolConnections:
    def __init__(self, name: str, tool: RemoteTool, redactors: Redactors) -> None:
        check(name, tool)
        self._name, self.redactors = name, redactors
        self.tool = tool  # as its files were last read
        self._files = tool.secret_files
        self._contents: Contents = {}
        self._in_files = Credentials()
        self._proxy = Proxy.at(tool.proxy) if tool.proxy else None
        self._client = self._client_for(tool.url, tool, tool.keepalive_seconds)
        self._own = self._client.headers | tool.headers
        self._authorizer: Authorizer | None = None
        if isinstance(auth := tool.auth, OAuth2):
            from gateway.tools.auth.oauth2 import Tokens  # which takes long to import

            self._authorizer = Tokens(name, self._client_for(auth.token_url, auth, 0), redactors)
        elif auth is not None:
            self._authorizer = sigv4.Signer(name, auth, redactors)

    async def close(self) -> None:
        if self._authorizer is not None:
            await self._authorizer.close()
        await self._client.close()

    async def prepare(self, sending: SendState) -> Login | None:
        """Bring the credential up to date, and with it the redactors. Raises `NoCredential`."""
        if self._files:
            self._read_files()
        if self._authorizer is None:
            return None
        seconds = self.tool.terms[None].timeout_seconds / 2
        if sending.credential_by is not None:
            seconds = sending.credential_by - time.monotonic()
        return await self._authorizer.login(self.tool, seconds)

    async def open(
        self, request: Request, added: Headers, sending: SendState, user: str | None
    ) -> Response:
        """Send `request` for that user, with `added` in place of its headers of those names."""
        login = await self.prepare(sending)
        own, replaced = self._own, dict(added)
        if names := self.tool.user_headers:
            if user is None:  # without the header, the tool would act with all our rights
                raise NoCredential("its headers name a user, and this request is for none")
            own = own | {name: users.filled(own[name], user) for name in names}
        if request.body or request.method not in READ_METHODS:
            replaced["content-length"] = str(len(request.body))
        pairs = [pair for pair in request.headers if pair[0] not in replaced]
        headers = (*own.items(), *(p for p in (*pairs, *replaced.items()) if p[0] not in own))
        path = path_at(self.tool, request)
        leaving = Request(request.method, path, request.query, headers, request.body)
        if login is not None:
            leaving = login.authorize(leaving)
        held = (self._in_files, login)
        response = await self._client.open(leaving, sending, self._proxy)
        response.credentials = held
        if self._authorizer and login and response.head.code == 401:
            self._authorizer.refused(login)
        return response

    def _read_files(self) -> None:
        try:
            contents = {file: file.read() for file in self._files}
            if contents == self._contents:
                return
            self.tool = tool = self.tool.with_contents(contents)
        except BadSecretFile as error:
            raise self._unusable(error) from None
        self._contents, self._in_files = contents, tool.credentials
        self._own = self._client.headers | tool.headers
        self._proxy = Proxy.at(tool.proxy) if tool.proxy else None
        self.redactors.add("files", self._in_files)

    def _client_for(self, url: str, section: RemoteTool | OAuth2, keepalive: float) -> HttpClient:
        calling = _calling(self.tool, section)
        if url.lower().startswith("https:"):
            calling.current()  # now, and not while a call waits
        current = partial(self._context, calling.current)
        return HttpClient(url, current, keepalive, proxied=self._proxy is not None)

    def _context(self, current: Callable[[], ssl.SSLContext]) -> ssl.SSLContext:
        try:
            return current()
        except GatewayError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: GatewayError) -> NoCredential:
        """A caller is not told where the gateway keeps its secrets."""
        if is_news("secret file", self._name, str(error)):
            log.error("tool %s: %s", self._name, error)
        return NoCredential(_SEE_THE_LOG)


def check(name: str, tool: RemoteTool) -> None:
    """Raises `GatewayError` where the tool needs a file or a package that is not there."""
    if isinstance(tool.auth, SigV4):
        sigv4.require_botocore(name)
    try:
        tls.context(tool.ca_file)
        if tool.client_cert_file:
            _calling(tool, tool).current()
    except GatewayError as error:
        raise GatewayError(f"tools.{name}: {error}") from None
    try:
        if isinstance(tool.auth, OAuth2):
            tls.context(tool.auth.ca_file)
    except GatewayError as error:
        raise GatewayError(f"tools.{name}.auth.{error}") from None


def _calling(tool: RemoteTool, section: RemoteTool | OAuth2) -> tls.Calling:
    return tls.Calling(section.ca_file, tool.client_cert_file, tool.client_key_file)
