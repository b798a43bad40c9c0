"""The least privileges, for three logins: the schema's owner, the replicas, and the SQL tools.

A SQL tool's statement shares a transaction, and so a session, with the settling of its effect.
A change of role within that session could be undone by the statement. So the session logs in as
a role that may write nothing of ours, except, by row security, the success of the one running
effect whose salt it shows. The gateway shows that salt only after the statement has ended.
"""

from psycopg import Connection
from psycopg.sql import SQL, Composable, Identifier

from gateway.model.effect import Effect
from gateway.model.errors import GatewayError
from gateway.store import migrate
from gateway.store.database import Endpoint, Transaction

_EVERYTHING = "SELECT, INSERT, UPDATE, DELETE"
# What replicas may not do. Only `receipts restore`, which the owner runs, deletes an effect.
_WITHHELD = {
    "INSERT, UPDATE, DELETE": ["alembic_version"],
    "UPDATE, DELETE": ["receipts", "log_stretches", "log_nodes", "log_labels"],
    "DELETE": [
        *("effects", "gateway", "callers", "credentials", "grants", "policies"),
        *("log", "log_keys", "ticket_keys"),
    ],
}
# The second check of authority, and then the one write.
_OF_TOOLS = {
    "SELECT": ["paused_tools", "callers", "grants"],
    "SELECT (singleton, authority_version, policy_digest)": ["gateway"],
    "SELECT (id, caller, revoked_at)": ["credentials"],
    "SELECT (id, ended_at, lease_until)": ["owners"],
    "SELECT, INSERT, UPDATE": ["effects"],
    "INSERT": ["payloads", "receipts"],
}

_OWN = "(SELECT effect_gateway.effect_in_hand())"
# In the order in which a write locks them.
_ROWS_OF_TOOLS = {
    "effects": f"USING (id = {_OWN}) WITH CHECK (id = {_OWN} AND state = 'succeeded')",
    "payloads": f"WITH CHECK (effect_id = {_OWN})",
    "receipts": f"WITH CHECK (effect_id = {_OWN} AND type = 'succeeded')",
}

_IN_HAND = """
CREATE OR REPLACE FUNCTION effect_gateway.effect_in_hand() RETURNS uuid
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT id FROM effect_gateway.effects
    WHERE id = nullif(current_setting('effect_gateway.effect', true), '')::uuid
      AND salt = decode(current_setting('effect_gateway.salt', true), 'hex')
      AND state = 'running' AND terms->>'recovery' = 'transaction'
$$
"""

_SHOW = """
SELECT pg_catalog.set_config('effect_gateway.effect', $1, true),
       pg_catalog.set_config('effect_gateway.salt', $2, true)
"""

# Through any role that it can become. Before PostgreSQL 16, CREATEROLE can join any role.
_IS_MIGHTY = """
SELECT bool_or(
    rolsuper OR rolcreaterole OR rolbypassrls OR rolname = ANY(%(others)s)
    OR rolname IN ('pg_write_all_data', 'pg_write_server_files', 'pg_execute_server_program')
    OR oid = (SELECT relowner FROM pg_class WHERE oid = 'effect_gateway.receipts'::regclass)
    OR oid = (SELECT nspowner FROM pg_namespace WHERE nspname = 'effect_gateway')
    OR oid = (SELECT datdba FROM pg_database WHERE datname = current_database())
)
FROM pg_roles WHERE pg_has_role((SELECT oid FROM pg_roles WHERE rolname = %(role)s), oid, 'MEMBER')
"""

_IS_OWNER = """
SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'effect_gateway.receipts'::regclass
"""

_POLICIES = """
SELECT tablename::text, policyname::text, roles::text[] FROM pg_policies
WHERE schemaname = 'effect_gateway'
"""

_IS_CONFINED = """
SELECT coalesce(bool_and(CASE relname
    WHEN 'receipts' THEN row_security_active(c.oid) AND has_table_privilege(c.oid, 'INSERT')
    ELSE NOT has_table_privilege(c.oid, 'INSERT, UPDATE, DELETE')
END), false)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE nspname = 'effect_gateway' AND relname IN ('receipts', 'grants')
"""

_Connection = Connection[tuple[object, ...]]


def grant(endpoint: Endpoint, gateway_role: str, tools_role: str | None) -> None:
    """As the owner. Run again, it locks no table, so it is safe beside running replicas."""
    with migrate.connect(endpoint) as outer:
        migrate.take_turn(outer)
        connection = outer.connection.driver_connection
        assert isinstance(connection, Connection)
        if connection.execute(_IS_OWNER).fetchone() != (True,):
            raise GatewayError("Only the schema's owner gives privileges. Connect as that role.")
        _check(connection, gateway_role)
        _reset(connection, gateway_role)
        for statement in (
            f"GRANT {_EVERYTHING} ON ALL TABLES IN SCHEMA effect_gateway TO {{}}",
            "ALTER DEFAULT PRIVILEGES IN SCHEMA effect_gateway "
            f"GRANT {_EVERYTHING} ON TABLES TO {{}}",
            *(f"REVOKE {what} ON {_named(on)} FROM {{}}" for what, on in _WITHHELD.items()),
        ):
            _run(connection, statement, gateway_role)
        if tools_role is not None:
            _check(connection, tools_role, gateway_role)
            _confine(connection, tools_role)
        _set_policies(connection, gateway_role, tools_role)


async def take_in_hand(tx: Transaction, claimed: Effect) -> None:
    """Let a SQL tool's session settle this effect. As parameters, which no other session sees."""
    if tx.confined:
        await tx.rows(_SHOW, claimed.id, (claimed.salt or b"").hex())


async def is_confined(tx: Transaction) -> bool:
    return bool(await tx.value(_IS_CONFINED))


def _check(connection: _Connection, role: str, *others: str) -> None:
    mighty = connection.execute(_IS_MIGHTY, {"role": role, "others": list(others)}).fetchone()
    if mighty == (None,):
        raise GatewayError(f"There is no database role {role!r}. Make it with CREATE ROLE first.")
    if mighty != (False,):
        raise GatewayError(
            f"The role {role!r} could get round any limit. It must own neither the database nor "
            "the schema, be no superuser, lack CREATEROLE, BYPASSRLS and pg_write_all_data, and "
            "belong to no role that has those. The tools' role must not belong to the gateway's."
        )


def _reset(connection: _Connection, role: str) -> None:
    _run(connection, "REVOKE ALL ON ALL TABLES IN SCHEMA effect_gateway FROM {}, PUBLIC", role)
    _run(connection, "REVOKE ALL ON SCHEMA effect_gateway FROM {}, PUBLIC", role)
    _run(connection, "GRANT USAGE ON SCHEMA effect_gateway TO {}", role)


def _confine(connection: _Connection, role: str) -> None:
    _reset(connection, role)
    for what, on in _OF_TOOLS.items():
        _run(connection, f"GRANT {what} ON {_named(on)} TO {{}}", role)
    _run(connection, _IN_HAND)
    _run(connection, "GRANT EXECUTE ON FUNCTION effect_gateway.effect_in_hand TO {}", role)


def _set_policies(connection: _Connection, gateway_role: str, tools_role: str | None) -> None:
    """Once there is row security it stays: without it, a tools' role could write any effect."""
    found = {(table, name): roles for table, name, roles in connection.execute(_POLICIES)}
    if tools_role is None and not found:
        return
    for table, rows in _ROWS_OF_TOOLS.items():
        for name, role, rule in (
            ("replicas", gateway_role, "USING (true)"),
            ("sql_tools", tools_role, rows),
        ):
            if role is not None and found.get((table, name)) != [role]:
                on = _named([table])
                _run(connection, f"ALTER TABLE {on} ENABLE ROW LEVEL SECURITY")
                _run(connection, f"DROP POLICY IF EXISTS {name} ON {on}")
                _run(connection, f"CREATE POLICY {name} ON {on} TO {{}} {rule}", role)


def _named(tables: list[str]) -> str:
    return ", ".join(f"effect_gateway.{table}" for table in tables)


def _run(connection: _Connection, statement: str, *roles: str) -> None:
    names: list[Composable] = [Identifier(role) for role in roles]
    connection.execute(SQL(statement).format(*names))
