"""Hints for a tool's credential, from its description's security schemes."""

import re
from collections.abc import Iterator, Sequence

from gateway.config.toml_text import Hint, one_line
from gateway.importer.document import Table, table, text
from gateway.model.request.header_names import acts_as_another

_MAX_HINTS = 4
_PLAIN_URL = re.compile(r"https?://[\w.:/%~-]+", re.ASCII)


def hints(tool: str, schemes: Sequence[Table]) -> list[Hint]:
    prefix = tool.upper().replace("-", "_")
    found = {repr(e.settings): e for scheme in schemes[:50] for e in _hints(prefix, scheme)}
    if found:
        return list(found.values())[:_MAX_HINTS]
    why = "The description names no login by a header. If the API takes a token:"
    return [Hint(why, {"headers": {"Authorization": f"Bearer ${{{prefix}_TOKEN}}"}})]


def _hints(prefix: str, scheme: Table) -> Iterator[Hint]:
    kind = text(scheme.get("scheme") if scheme.get("type") == "http" else scheme.get("type"))
    kind, name, token = kind.lower(), text(scheme.get("name")), f"${{{prefix}_TOKEN}}"
    said = one_line(text(scheme.get("description")), 160)
    if text(scheme.get("x-amazon-apigateway-authtype")).lower() == "awssigv4":
        auth = {"kind": "sigv4", "region": "${AWS_REGION}", "service": f"${{{prefix}_SERVICE}}"}
        yield Hint("AWS's signature:", {"auth": auth})
    elif kind == "basic":
        value = f"Basic ${{{prefix}_BASIC}}"
        yield Hint("USER:PASSWORD in Base64:", {"headers": {"Authorization": value}})
    elif kind == "apikey" and scheme.get("in") == "header":
        if re.fullmatch(r"[\w-]{1,100}", name, re.ASCII) and not acts_as_another(name.lower()):
            yield Hint(f"A key in a header. {said}", {"headers": {name: token}})
    elif kind in ("bearer", "oauth2", "openidconnect"):
        flow = table(table(scheme.get("flows")).get("clientCredentials"))
        url = text((scheme if scheme.get("flow") == "application" else flow).get("tokenUrl"))
        if _PLAIN_URL.fullmatch(url):
            auth = {"kind": "oauth2", "token_url": url}
            auth |= {key: f"${{{prefix}_{key.upper()}}}" for key in ("client_id", "client_secret")}
            yield Hint("OAuth2's client credentials:", {"auth": auth})
        yield Hint("A bearer token:", {"headers": {"Authorization": f"Bearer {token}"}})
