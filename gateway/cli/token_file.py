"""Running a command as the holder of a token, and not as whoever holds the database."""

from __future__ import annotations

import json
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from gateway.cli import common
from gateway.model.errors import GatewayError

if TYPE_CHECKING:
    from gateway.authority.access import Access
    from gateway.model.changes.actions import Actor

Result = TypeVar("Result")

# A file, since other users can read a command's arguments.
TokenFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Act as the holder of this token or JWT. - is stdin."),
]


def run_as(
    token_file: Path | None, reason: str | None, work: Callable[[Access, Actor], Awaitable[Result]]
) -> Result:
    if token_file is None:
        return common.run(lambda access: work(access, common.actor(reason)))
    token = _read(token_file)

    async def as_its_holder(access: Access) -> Result:
        from gateway.authority import key_secrets
        from gateway.authority.tokens import Authenticator
        from gateway.model.changes.actions import Actor

        seconds, issuers = access.config.server.database_timeout_seconds, access.config.oidc
        async with access.database.transaction() as tx:
            secret = await key_secrets.in_use(tx, access.config.receipts)
        authenticator = Authenticator(access.database, seconds, secret, issuers.values())
        try:
            identity = await authenticator.authenticate(token)
        finally:
            await authenticator.close()
        return await work(access, Actor(identity.caller, reason, identity))

    return common.run(as_its_holder)


def _read(path: Path) -> str:
    raw = sys.stdin.buffer.read() if str(path) == "-" else common.given(f"@{path}")
    # PowerShell's `>` writes UTF-16.
    words = raw.decode(json.detect_encoding(raw), "replace").split()
    if len(words) != 1:
        raise GatewayError(f"{common.plain(path)} must hold one token, and nothing else.")
    return words[0]
