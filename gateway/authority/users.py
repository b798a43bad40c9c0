"""Which user a person means by a name."""

from dataclasses import dataclass

from gateway.authority import key_secrets
from gateway.config.settings import Config
from gateway.model import users
from gateway.model.problems import invalid, shown
from gateway.store.postgres.database import Transaction


@dataclass(frozen=True, slots=True)
class User:
    id: str
    issuer: str | None = None  # None where it was named by its id
    name: str | None = None


async def named(tx: Transaction, config: Config, text: str) -> User:
    """From an id or a token's `sub`. Where several issuers have users, that is `SECTION/sub`."""
    if users.is_id(name := text.strip()):
        return User(name)
    issuers = {section: each.issuer for section, each in config.oidc.items() if each.caller_claim}
    if not issuers:
        raise invalid("No [oidc.NAME] section has caller_claim, so name a user by its id, user_...")
    section, slash, rest = name.partition("/")
    if slash and section in issuers:
        name = rest
    elif len(issuers) == 1:
        (section,) = issuers
    else:
        forms = " or ".join(f"{each}/NAME" for each in issuers)
        raise invalid(f"Several issuers have users. Write {forms}.")
    if not users.is_name(name):
        raise invalid(f"{shown(name)} is no user. Give the `sub` of the user's tokens.")
    secret = await key_secrets.in_use(tx, config.receipts)
    return User(users.id_of(secret, issuers[section], name), issuers[section], name)


async def id_in_filter(tx: Transaction, config: Config, text: str | None) -> str | None:
    return text and (await named(tx, config, text)).id
