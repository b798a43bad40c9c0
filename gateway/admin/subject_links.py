"""Links from an identity provider's subjects to callers."""

from collections.abc import Iterable
from dataclasses import dataclass

from gateway.admin import barrier, callers
from gateway.admin.authority_edit import Edit
from gateway.admin.views import Barrier
from gateway.authority import tokens
from gateway.authority.access import Access
from gateway.config.settings import Config
from gateway.model import grant_text
from gateway.model.call import Role
from gateway.model.changes.actions import Actor
from gateway.model.problems import Code, Problem, invalid, shown
from gateway.store import authority, search, subject_links
from gateway.store.postgres.database import Transaction


@dataclass(frozen=True, slots=True)
class Subject:
    issuer: str  # its URL, or the name of its section in gateway.toml
    subject: str


async def add_caller(
    access: Access, actor: Actor, name: str, role: Role, who: Subject, groups: Iterable[str] = ()
) -> None:
    """A caller that has no token of the gateway's."""
    async with access.changing_authority(actor) as tx:
        await callers.check_unused(tx, name)
        edit = Edit(tx, actor)
        edit.add_tokenless_caller(name, role, grant_text.groups(role, groups))
        edit.link(name, *await _unlinked(access.config, tx, who))
        await edit.save()


async def link(access: Access, actor: Actor, name: str, who: Subject, revoke_token: bool) -> None:
    async with access.changing_authority(actor) as tx:
        await callers.active(tx, name)
        revoked = await authority.revoke_tokens(tx, name) if revoke_token else []
        edit = Edit(tx, actor)
        edit.link(name, *await _unlinked(access.config, tx, who), revoked)
        await edit.save()


async def unlink(access: Access, actor: Actor, name: str, who: Subject, wait: bool) -> Barrier:
    async with access.changing_authority(actor) as tx:
        await callers.known(tx, name)
        # The issuer need not be configured any more.
        issuer = issuer_url(access.config, who.issuer)
        found = await subject_links.live(tx, tokens.subject_digest(issuer, who.subject))
        if not found or found[0].caller != name:
            raise Problem(
                Code.NOT_FOUND,
                f"The subject {shown(who.subject)} of {shown(issuer)} is not linked to {name}.",
            )
        edit = Edit(tx, actor)
        edit.unlink(found[0])
        await edit.save()
    return await barrier.admitted_earlier(access, search.Filter(caller=name), wait)


async def _unlinked(config: Config, tx: Transaction, who: Subject) -> tuple[str, str]:
    """Its issuer's URL and its subject, if it can be linked."""
    issuer = issuer_url(config, who.issuer)
    check_configured(config, issuer)
    grant_text.check_subject(who.subject)
    for taken in await subject_links.live(tx, tokens.subject_digest(issuer, who.subject)):
        raise Problem(Code.CONFLICT, f"This subject is linked to {taken.caller}. Unlink it first.")
    return issuer, who.subject


def issuer_url(config: Config, issuer: str) -> str:
    return config.oidc[issuer].issuer if issuer in config.oidc else issuer


def check_configured(config: Config, url: str) -> None:
    if url not in (known := [each.issuer for each in config.oidc.values()]):
        raise invalid(
            f"The issuer {shown(url)} has no [oidc.NAME] section in gateway.toml. It must match "
            f"to the letter, a final slash too. Configured: {', '.join(known) or 'none'}."
        )


def subject_of(issuer: str | None, subject: str | None) -> Subject | None:
    if issuer is None and subject is None:
        return None
    if issuer is None or subject is None:
        raise invalid("Give both the issuer and the subject, or neither.")
    return Subject(issuer, subject)
