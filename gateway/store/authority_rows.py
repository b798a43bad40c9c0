"""Writing callers, credentials and grants. However many there are, each kind is one statement."""

import msgspec
from msgspec import Struct

from gateway.model.grants import Caller, Grant
from gateway.store.postgres.database import Transaction


class Credential(Struct, frozen=True):
    id: str
    caller: str
    digest: bytes  # of a token, or of an issuer and a subject
    issuer: str | None = None
    subject: str | None = None


class Rows(Struct):
    callers: list[Caller] = []
    credentials: list[Credential] = []
    grants: list[Grant] = []
    groups: dict[str, tuple[str, ...]] = {}  # by caller
    revoked_callers: list[str] = []
    revoked_credentials: list[str] = []
    revoked_grants: list[str] = []


_ADD = """
INSERT INTO effect_gateway.{0}
SELECT * FROM json_populate_recordset(NULL::effect_gateway.{0}, $1::json)
"""

_REVOKE = """
UPDATE effect_gateway.{0} SET revoked_at = $2
WHERE {1} IN (SELECT json_array_elements_text($1::json))
"""

_SET_GROUPS = """
UPDATE effect_gateway.callers SET groups = value FROM jsonb_each($1::text::jsonb) WHERE name = key
"""

# An ended link keeps its row, since effects name it, and gives up only the digest.
_FREE_DIGESTS = """
UPDATE effect_gateway.credentials SET token_digest = sha256(uuid_send(gen_random_uuid()))
FROM json_to_recordset($1::json) AS wanted (digest text)
WHERE token_digest = decode(digest, 'base64') AND revoked_at IS NOT NULL
"""

_ADD_CREDENTIALS = """
INSERT INTO effect_gateway.credentials (id, caller, token_digest, issuer, subject, created_at)
SELECT id, caller, decode(digest, 'base64'), issuer, subject, $2
FROM json_to_recordset($1::json) AS (id text, caller text, digest text, issuer text, subject text)
"""


def queue_write(tx: Transaction, rows: Rows) -> None:
    """Revocations come first, so that a subject can move to another caller."""
    for query, values, *more in (
        (_REVOKE.format("grants", "id"), rows.revoked_grants, tx.now),
        (_REVOKE.format("credentials", "id"), rows.revoked_credentials, tx.now),
        (_REVOKE.format("callers", "name"), rows.revoked_callers, tx.now),
        (_ADD.format("callers"), rows.callers),
        (_SET_GROUPS, rows.groups),
        (_FREE_DIGESTS, [each for each in rows.credentials if each.issuer]),
        (_ADD_CREDENTIALS, rows.credentials, tx.now),
        (_ADD.format("grants"), rows.grants),
    ):
        if values:
            document = msgspec.json.encode(values).decode()
            tx.connection.carried(len(document))
            tx.queue(query, document, *more)
