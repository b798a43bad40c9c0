"""Refusing a revoked token before its large body is read. Admission checks it again."""

from gateway.authority.policy.evaluator import revocation
from gateway.engine.lease import Lease
from gateway.model import decisions, receipts
from gateway.model.call import Identity
from gateway.model.problems import Problem
from gateway.store import authority_snapshot, refusals
from gateway.store.postgres.batcher import Batcher
from gateway.store.postgres.database import Database


class RevokedTokenCheck:
    def __init__(self, database: Database, lease: Lease, timeout_seconds: float) -> None:
        self._database, self._lease = database, lease
        self._batcher: Batcher[tuple[Identity, str], None] = Batcher(
            self._run, timeout_seconds=timeout_seconds
        )

    async def require(self, identity: Identity, tool: str) -> None:
        await self._batcher.submit((identity, tool))

    async def _run(self, asked: list[tuple[Identity, str]]) -> list[Problem | None]:
        async with self._database.transaction() as tx:
            identities = [identity for identity, _ in asked]
            found = await authority_snapshot.read(tx, None, identities, actions=())
            denials = [revocation(found, identity) for identity, _ in asked]
            written = [
                receipts.receipt(
                    receipts.Type.DENIED,
                    tx.now,
                    identity.caller,
                    tool,
                    rule=denial.rule,
                    credential_id=identity.credential_id,
                    user_id=identity.user_id,
                )
                for (identity, tool), denial in zip(asked, denials, strict=True)
                if denial is not None
            ]
            await refusals.write(tx, self._lease.owner, written)
        return [None if each is None else decisions.problem(each, None) for each in denials]
