"""The people on whom an approval rests, as things stand. Read it under the authority lock."""

from collections.abc import Iterable

from gateway.model.reviews import Approvers
from gateway.store.postgres.database import Transaction

# A rotation replaces a token, and withdraws nobody. Unlinking a subject does.
_STANDS = """
caller.revoked_at IS NULL AND (credential.revoked_at IS NULL OR credential.issuer IS NULL)
"""

_APPROVERS = f"""
SELECT credential.id, ARRAY(
    SELECT jsonb_array_elements_text(groups) WHERE jsonb_typeof(groups) = 'array'
)
FROM effect_gateway.credentials credential
JOIN effect_gateway.callers caller ON caller.name = credential.caller
WHERE credential.id = ANY(string_to_array($1, ' '))
  AND role IN ('approver', 'operator') AND {_STANDS}
"""

_IN_USE = f"""
SELECT live.id FROM effect_gateway.credentials credential
JOIN effect_gateway.callers caller ON caller.name = credential.caller
JOIN effect_gateway.credentials live ON live.caller = caller.name AND live.revoked_at IS NULL
WHERE credential.id = $1 AND {_STANDS}
ORDER BY live.id <> credential.id, live.issuer IS NOT NULL, live.created_at LIMIT 1
"""

_WAITED_FOR = """
SELECT need->>'group', max((need->>'count')::integer), count(*) FROM effect_gateway.effects,
    jsonb_path_query(review, '$.needs[*] ? (@.group != null)') need
WHERE state = 'pending' GROUP BY 1
"""


async def waited_for(tx: Transaction) -> dict[str, tuple[int, int]]:
    """By group: the most approvals that a pending effect needs of it, and how many need any."""
    return {group: (most, count) for group, most, count in await tx.rows(_WAITED_FOR)}


async def standing(tx: Transaction, credential_ids: Iterable[str | None]) -> Approvers:
    if not (wanted := " ".join(filter(None, credential_ids))):
        return {}
    return {each: frozenset(groups) for each, groups in await tx.rows(_APPROVERS, wanted)}


async def credential_in_use(tx: Transaction, credential_id: str | None) -> str | None:
    """This credential, or the one that has replaced it. None where its holder is withdrawn."""
    return next((each for (each,) in await tx.rows(_IN_USE, credential_id)), None)
