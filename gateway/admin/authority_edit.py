"""Changes to callers and grants, each with its receipt. Any number are stored in one round trip."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from gateway.authority import tokens
from gateway.model import grants
from gateway.model.call import Role
from gateway.model.changes.actions import Actor
from gateway.model.grant_text import GrantTerms
from gateway.model.grants import Caller, Grant
from gateway.model.receipts import Receipt, Type, receipt
from gateway.store import authority, effects
from gateway.store.authority_rows import Credential, Rows, queue_write
from gateway.store.postgres.database import Transaction
from gateway.store.subject_links import SubjectLink


class Edit:
    """For use within `Access.changing_authority`. It checks nothing, and stores only on `save`.

    `unlifted` holds the unlifted grants of each caller whose grants will change.
    """

    def __init__(self, tx: Transaction, actor: Actor, unlifted: Iterable[Grant] = ()) -> None:
        self._tx, self._actor, self._unlifted = tx, actor, unlifted
        self._rows = Rows()
        self._receipts: list[Receipt] = []

    def add_caller(self, name: str, role: Role, groups: tuple[str, ...]) -> str:
        """Returns its token."""
        token, credential_id = self._issue(name)
        self.add_tokenless_caller(name, role, groups, credential_id=credential_id)
        return token

    def add_tokenless_caller(
        self, name: str, role: Role, groups: tuple[str, ...], **facts: str
    ) -> None:
        self._rows.callers.append(Caller(name, role, self._tx.now, groups=groups))
        self._record(Type.CALLER_ADDED, name, role=role, groups=groups or None, **facts)

    def rotate(self, name: str, revoked: list[str]) -> str:
        token, credential_id = self._issue(name)
        self._record(
            Type.TOKEN_ROTATED, name, credential_id=credential_id, revoked_credentials=revoked
        )
        return token

    def set_groups(self, caller: Caller, groups: tuple[str, ...]) -> None:
        self._rows.groups[caller.name] = groups
        self._record(Type.GROUPS_CHANGED, caller.name, groups=groups, previous_groups=caller.groups)

    def revoke_caller(self, name: str) -> None:
        self._rows.revoked_callers.append(name)
        self._record(Type.CALLER_REVOKED, name)

    def link(self, name: str, issuer: str, subject: str, revoked: Sequence[str] = ()) -> None:
        digest = tokens.subject_digest(issuer, subject)
        credential = Credential(tokens.new_id("cred"), name, digest, issuer, subject)
        self._rows.credentials.append(credential)
        # A subject may be an email address, so the receipt names only the credential.
        self._record(
            Type.SUBJECT_LINKED,
            name,
            issuer=issuer,
            credential_id=credential.id,
            revoked_credentials=revoked or None,
        )

    def unlink(self, link: SubjectLink) -> None:
        self._rows.revoked_credentials.append(link.id)
        self._record(
            Type.SUBJECT_UNLINKED, link.caller, issuer=link.issuer, revoked_credentials=[link.id]
        )

    def add_grant(self, caller: str, terms: GrantTerms) -> Grant:
        grant = terms.grant(tokens.new_id("grant"), caller, self._tx.now)
        self._rows.grants.append(grant)
        self._record(
            Type.GRANT_ADDED,
            caller,
            grant_id=grant.id,
            action=grant.action,
            expires_at=grant.expires_at,
            max=grant.max or None,
            approve_over=grant.approve_over or None,
            budgets=grant.budgets or None,
            approvers=grant.approvers,
            approvals=grant.approvals if grant.approvals > 1 else None,
        )
        return grant

    def revoke_grant(self, grant: Grant) -> None:
        """It counts as ended before any grant of this edit is added."""
        self._rows.revoked_grants.append(grant.id)
        self._record(Type.GRANT_REVOKED, grant.caller, grant_id=grant.id)

    async def save(self) -> None:
        """All of it takes hold under one new authority version."""
        if not self._receipts:
            return
        tx, rows = self._tx, self._rows
        queue_write(tx, rows)
        after = [*revoking(self._unlifted, rows.revoked_grants, tx.now), *rows.grants]
        added = {grant.id for grant in rows.grants}
        lifted = [each for own in grants.by_caller(after) for each in _lifted(own, added, tx.now)]
        if lifted:
            await authority.lift_grants(tx, lifted)
        await authority.raise_version(tx)
        await effects.write(tx, [], self._receipts)

    def _issue(self, caller: str) -> tuple[str, str]:
        token, credential_id = tokens.mint(), tokens.new_id("cred")
        self._rows.credentials.append(Credential(credential_id, caller, tokens.digest(token)))
        return token, credential_id

    def _record(self, kind: Type, caller: str, **facts: Any) -> None:
        self._receipts.append(receipt(kind, self._tx.now, caller, **self._actor.facts, **facts))


def revoking(found: Iterable[Grant], ids: Iterable[str], now: datetime) -> list[Grant]:
    """The grants as they will be once these are revoked."""
    revoked = set(ids)
    return [replace(each, revoked_at=now) if each.id in revoked else each for each in found]


def _lifted(own: list[Grant], added: set[str], now: datetime) -> set[str]:
    ended = grants.lifted(own, now)
    if binding := grants.still_binding(own, now):
        ended += [
            each for new in own if new.id in added for each in grants.lifted(binding, now, new)
        ]
    return {grant.id for grant in ended}
