"""Checks of a configuration that reading it cannot make."""

import asyncio
from collections.abc import Iterator

from gateway.admin import key_changes
from gateway.authority import key_secrets
from gateway.authority.access import Access
from gateway.config import tls
from gateway.config.mcp import McpTool
from gateway.config.operations import Operation
from gateway.config.remote import RemoteTool
from gateway.config.settings import Config
from gateway.config.statement import statement
from gateway.config.tools import BaseTool, SqlTool
from gateway.model.errors import GatewayError
from gateway.model.messages import Request
from gateway.store.postgres.database import Database
from gateway.store.schema import embedded_privileges, privileges, statement_check
from gateway.tools import connections

_NO_LOGIN = """\
SQL tools need a database login of their own, so that no statement can change the gateway's records.
1. In the gateway's database, run:
     CREATE ROLE effect_tools LOGIN PASSWORD '...';
     GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO effect_tools;
     GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO effect_tools;
   Better, grant only what the tools' statements use.
2. Under [server], set sql_tools_database_url: the same database, with that user and password."""

_Action = tuple[str, str, str, str | None]


def actions(config: Config) -> list[_Action]:
    """Each action with what it matches, where its key comes from, and its recovery."""
    return [row for name, tool in config.tools.items() for row in _actions_of(name, tool)]


def _actions_of(name: str, tool: BaseTool) -> Iterator[_Action]:
    is_mcp = isinstance(tool, McpTool)
    given_key = "the client's" if is_mcp else "Idempotency-Key"
    for action, operation in tool.operations.items():
        match = "tools/call" if is_mcp else operation.match
        key = _business_key(operation) or given_key
        if operation.is_effect:
            method, path = ("", "") if is_mcp else match.split()
            calls = tool.calls_like(Request(method.upper(), path, "", (), b""))
            terms = tool.terms_for(action, calls)
            if terms.key_field and key == given_key:
                key += f", or {terms.key_field}"
            yield f"{name}.{action}", match, key, terms.recovery
        else:
            yield f"{name}.{action}", match, "none: a read", None
    yield from _profile_rows(name, tool)
    if tool.profile.form:
        yield f"{name}.query", "any query", "none: a read", None
        yield f"{name}.NAME", "any other mutation", given_key, tool.terms[None].recovery
    elif isinstance(tool, RemoteTool):
        other, match = ("NAME", "any other tool") if is_mcp else ("METHOD", "any other")
        yield f"{name}.{other}", match, given_key, tool.terms[None].recovery


def _profile_rows(name: str, tool: BaseTool) -> Iterator[_Action]:
    for label, calls in tool.profile.calls.items():
        if calls.effect is False:
            yield f"{name}.get", label, "none: a read", None
        elif calls.recovery or calls.key_field:
            own = "the request" if calls.keyless else calls.key_field
            key = f"Idempotency-Key, or {own}" if own else "Idempotency-Key"
            action = "NAME" if tool.unmatched == "deny" else calls.method[0].lower()
            yield f"{name}.{action}", label, key, tool.terms_for(None, calls).recovery


def _business_key(operation: Operation) -> str:
    text = "equal arguments" if operation.is_keyed_by_arguments else ", ".join(operation.key)
    if operation.window_seconds is not None:
        text += f" within {operation.window_seconds:g} s"
    if operation.superseded_by:
        text += f" until {' or '.join(operation.superseded_by)}"
    return text + ", for all callers" * (operation.key_scope == "tool")


def check_files(config: Config) -> None:
    key_secrets.configured(config.receipts)
    _require_sql_tools_login(config)
    _require_known_credentials(config)
    tools = config.tools.items()
    files = {f"tools.{name}": tool.ca_file for name, tool in tools if isinstance(tool, RemoteTool)}
    files |= {f"oidc.{name}": issuer.ca_file for name, issuer in config.oidc.items()}
    files |= {f"webhooks.{name}": hook.ca_file for name, hook in config.webhooks.items()}
    files["policy.opa"] = config.policy.opa.ca_file if config.policy.opa else None
    for section, ca_file in files.items():
        try:
            tls.context(ca_file)
        except GatewayError as error:
            raise GatewayError(f"{section}.{error}") from None
    for name, issuer in config.oidc.items():
        try:
            issuer.read_token()
        except ValueError as error:
            raise GatewayError(f"oidc.{name}.token_file: {error}.") from None
    for name, tool in tools:
        if isinstance(tool, RemoteTool):
            connections.check(name, tool)
    if (server := config.server).tls_cert_file is not None:
        tls.serving(server.tls_cert_file, server.tls_key_file, server.tls_client_ca_file)


def _require_known_credentials(config: Config) -> None:
    """Either guess could be wrong: a key would leak, or an id be cut out of answers."""
    for name, tool in config.tools.items():
        for variable in tool.credentials.undecided_variables:
            raise GatewayError(
                f"tools.{name}.url: ${{{variable}}} puts a generated value in the path, which "
                f"could be a key or an id. Set redact = {{ {variable} = true }} if it is secret, "
                "and false if answers may show it."
            )


async def check_database(access: Access) -> list[str]:
    """Returns which grants would lose calls."""
    if changed := await key_changes.unconfirmed(access):
        raise GatewayError(key_changes.refusal(changed))
    await check_sql_tools_login(access)
    database = Database(access.database.endpoint.of_sql_tools, 1)
    try:
        await _check_statements(access.config, database)
    finally:
        await database.close()
    return await key_changes.warnings(access)


async def check_sql_tools_login(access: Access) -> None:
    """Set it up, where that is ours to do, and refuse one that could change our records."""
    if not _has_sql_tools(access.config):
        return
    _require_sql_tools_login(access.config)
    endpoint, is_embedded = access.database.endpoint, access.config.server.database_url is None
    if is_embedded:
        await asyncio.to_thread(embedded_privileges.set_up, endpoint)
    try:
        await asyncio.to_thread(privileges.ensure_confined, endpoint)
    except GatewayError as error:
        setting = "The login of SQL tools" if is_embedded else "server.sql_tools_database_url"
        raise GatewayError(f"{setting}: {error}") from None


def _has_sql_tools(config: Config) -> bool:
    return any(isinstance(tool, SqlTool) for tool in config.tools.values())


def _require_sql_tools_login(config: Config) -> None:
    server = config.server
    if _has_sql_tools(config) and server.database_url and not server.sql_tools_database_url:
        raise GatewayError(_NO_LOGIN)


async def _check_statements(config: Config, database: Database) -> None:
    for name, tool in config.tools.items():
        for action, operation in tool.operations.items() if isinstance(tool, SqlTool) else ():
            async with database.transaction(by_index=False) as tx:
                text = statement(operation.sql).text
                if cause := statement_check.fault(tx.connection.driver.pgconn, text):
                    raise GatewayError(f"tools.{name}.operations.{action}.sql: {cause}")
