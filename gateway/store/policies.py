"""Policy versions."""

from sqlalchemy import select

from gateway.store.database import Transaction
from gateway.store.schema import gateway, policies


async def active(tx: Transaction) -> str | None:
    """The active version's digest. None for the default policy."""
    digest: str | None = (await tx.run(select(gateway.c.policy_digest)))[0]["policy_digest"]
    return digest


async def bundle(tx: Transaction, digest: str) -> bytes:
    return bytes(
        (await tx.run(select(policies.c.bundle).where(policies.c.digest == digest)))[0]["bundle"]
    )
