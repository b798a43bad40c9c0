"""Credentials that stand for a subject of an identity provider."""

from datetime import datetime

import msgspec
from sqlalchemy import select

from gateway.store.postgres.database import Transaction
from gateway.store.schema.tables import credentials


class SubjectLink(msgspec.Struct, frozen=True):
    id: str
    caller: str
    issuer: str
    subject: str
    created_at: datetime


async def live(tx: Transaction, digest: bytes | None = None) -> list[SubjectLink]:
    query = select(*(credentials.c[name] for name in SubjectLink.__struct_fields__)).where(
        credentials.c.issuer.is_not(None), credentials.c.revoked_at.is_(None)
    )
    if digest is not None:
        query = query.where(credentials.c.token_digest == digest)
    return msgspec.convert(
        await tx.run(query.order_by(credentials.c.created_at)), list[SubjectLink]
    )


async def any_credential(tx: Transaction, caller: str) -> str:
    """One of the caller's credentials of either kind: a live one, if it has any."""
    query = select(credentials.c.id).where(credentials.c.caller == caller)
    rows = await tx.run(query.order_by(credentials.c.revoked_at.desc().nulls_first()).limit(1))
    return str(rows[0]["id"])
