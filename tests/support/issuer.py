"""A local OpenID provider: a discovery document, a key set, and tokens to order."""

import json
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.servers import Handler, Server

AUDIENCE = "effect-gateway"


class Issuer(Server):
    def __init__(self, tls=None):
        super().__init__(_Handler, tls)
        self.discovery = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        self.published, self.fetches, self.status = {}, [], 200
        self._keys = {}
        self.add_key("first")

    def add_key(self, kid, key=None, algorithm="ES256", publish=True):
        key = key or ec.generate_private_key(ec.SECP256R1())
        self._keys[kid] = key, algorithm
        if publish:
            jwk = jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
            self.published[kid] = jwk | {"kid": kid}

    def token(self, subject, kid="first", headers=None, **claims):
        """A claim that is None is left out."""
        usual = {"iss": self.url, "aud": AUDIENCE, "sub": subject, "exp": int(time.time()) + 600}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        headers = {"kid": kid} if headers is None else headers
        return jwt.api_jws.encode(json.dumps(claims).encode(), *self._keys[kid], headers=headers)


class _Handler(Handler):
    def do_GET(self):
        issuer = self.server
        document = {"/.well-known/openid-configuration": issuer.discovery}.get(self.path)
        if self.path == "/keys":
            issuer.fetches.append(time.monotonic())
            document = {"keys": list(issuer.published.values())}
        self.send_response(issuer.status if document else 404)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())
