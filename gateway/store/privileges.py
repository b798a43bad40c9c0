"""The least privileges, for three logins: the schema's owner, the replicas, and the SQL tools.

A SQL tool's statement shares a transaction, and so a session, with the settling of its effect.
A change of role within that session could be undone by the statement. So the session logs in as
a role that may write nothing of ours, except, by row security, the success of the one running
effect whose salt it shows. The gateway shows that salt only after the statement has ended.
"""

import re
from typing import Any

from psycopg import Connection
from psycopg.sql import SQL, Composable, Identifier

from gateway.model.effect import Effect
from gateway.model.errors import GatewayError
from gateway.store import migrate, schema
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
    "SELECT": ["paused_tools", "callers", "grants", "effects"],
    "SELECT (singleton, authority_version, policy_digest)": ["gateway"],
    "SELECT (id, caller, revoked_at)": ["credentials"],
    "SELECT (id, ended_at, lease_until)": ["owners"],
    "INSERT": ["effects", "payloads", "receipts"],
    # By column, since UPDATE on a whole table allows any lock on it.
    f"UPDATE ({', '.join(schema.effects.columns.keys())})": ["effects"],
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
    OR rolreplication AND cardinality(%(others)s::name[]) > 0
    OR rolname IN ('pg_write_all_data', 'pg_write_server_files', 'pg_execute_server_program')
    OR oid = (SELECT relowner FROM pg_class WHERE oid = 'effect_gateway.receipts'::regclass)
    OR oid = (SELECT nspowner FROM pg_namespace WHERE nspname = 'effect_gateway')
    OR oid = (SELECT datdba FROM pg_database WHERE datname = current_database())
)
FROM pg_roles WHERE pg_has_role((SELECT oid FROM pg_roles WHERE rolname = %(role)s), oid, 'MEMBER')
"""
# Each could read our secrets, or lock our tables.
_READERS = ["pg_read_all_data", "pg_read_server_files", "pg_maintain"]

_IS_OWNER = """
SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'effect_gateway.receipts'::regclass
"""

_POLICIES = """
SELECT tablename::text, policyname::text, roles::text[] FROM pg_policies
WHERE schemaname = 'effect_gateway'
"""

# Whoever was given privileges here, and whether as a replica: only those may add a grant.
_WRITERS = """
SELECT pg_get_userbyid(grantee)::text, bool_or(relname = 'grants')
FROM pg_class, aclexplode(relacl)
WHERE oid IN ('effect_gateway.receipts'::regclass, 'effect_gateway.grants'::regclass)
  AND privilege_type = 'INSERT' AND grantee NOT IN (0, relowner)
GROUP BY 1 ORDER BY 1
"""

_LOGIN = """
SELECT usename::text FROM pg_stat_activity WHERE pid = %s AND datname = current_database()
"""

_WRITES_FREELY = """
SELECT bool_or(
    has_table_privilege(%(role)s, oid, 'UPDATE, DELETE, TRUNCATE, TRIGGER')
    OR has_any_column_privilege(%(role)s, oid, 'INSERT, UPDATE') AND NOT relrowsecurity
)
FROM pg_class WHERE relnamespace = 'effect_gateway'::regnamespace AND relkind = 'r'
"""

# Functions that it can call or trigger, and that run as a role which may change our records.
_BORROWED_RIGHTS = """
SELECT oid::regprocedure::text FROM pg_proc p
WHERE prosecdef AND prorettype <> 'event_trigger'::regtype
  AND has_table_privilege(proowner, 'effect_gateway.grants', 'INSERT')
  AND oid <> 'effect_gateway.effect_in_hand'::regproc
  AND NOT EXISTS (
      SELECT FROM pg_depend WHERE (classid, objid, deptype) = (p.tableoid, p.oid, 'e')
  )
  AND (
      has_function_privilege(%(role)s, oid, 'EXECUTE')
      AND has_schema_privilege(%(role)s, pronamespace, 'USAGE')
      OR EXISTS (
          SELECT FROM pg_trigger WHERE tgfoid = p.oid AND (
              has_any_column_privilege(%(role)s, tgrelid, 'INSERT, UPDATE')
              OR has_table_privilege(%(role)s, tgrelid, 'DELETE, TRUNCATE')
          )
      )
  )
ORDER BY 1
"""

_Connection = Connection[tuple[Any, ...]]


def grant(endpoint: Endpoint, gateway_role: str | None, tools_role: str | None) -> None:
    """As the owner. Run again, it locks no table, so it is safe beside running replicas."""
    with migrate.in_turn(endpoint) as connection:
        if not _holds(connection, _IS_OWNER):
            raise GatewayError("Only the schema's owner gives privileges. Connect as that role.")
        if gateway_role is not None:
            _check(connection, gateway_role)
            _empower(connection, gateway_role)
        if tools_role is not None:
            _check_tools_role(connection, tools_role)
            _confine(connection, tools_role)
        _set_policies(connection)


def ensure_confined(endpoint: Endpoint) -> None:
    """Refuse a login for SQL tools that could change our records. The owner sets it up first."""
    with migrate.connect(endpoint.of_sql_tools) as tools, migrate.in_turn(endpoint) as connection:
        pid = tools.exec_driver_sql("SELECT pg_backend_pid()").scalar()
        if (login := connection.execute(_LOGIN, [pid]).fetchone()) is None:
            raise GatewayError("It must name the same database as database_url.")
        [role] = login
        _check_tools_role(connection, role)
        if not _is_confined(connection, role) and _holds(connection, _IS_OWNER):
            _confine(connection, role)
            _set_policies(connection)
        if not _is_confined(connection, role):
            raise GatewayError(
                f"The role {role!r} is not set up for SQL tools. As the schema's owner, run "
                f"`effect-gateway migrate --tools-role {role}`. The role must get nothing in the "
                "schema effect_gateway through another role."
            )
        if names := [name for (name,) in connection.execute(_BORROWED_RIGHTS, {"role": role})]:
            raise GatewayError(
                f"The role {role!r} could change the gateway's records through these SECURITY "
                f"DEFINER functions: {', '.join(names)}. Give each an owner that has no rights in "
                "the schema effect_gateway, with ALTER FUNCTION ... OWNER TO. If no tool needs "
                "one, REVOKE EXECUTE ON FUNCTION ... FROM PUBLIC."
            )


async def take_in_hand(tx: Transaction, claimed: Effect) -> None:
    """Let a SQL tool's session settle this effect. As parameters, which no other session sees."""
    await tx.rows(_SHOW, claimed.id, (claimed.salt or b"").hex())


def _is_confined(connection: _Connection, role: str) -> bool:
    """It has all that this release's statements need, and writes only under row security."""
    if _holds(connection, _WRITES_FREELY, role=role):
        return False
    needs = []
    for what, tables in _OF_TOOLS.items():
        privilege, *columns = re.findall(r"\w+", what)
        for table in (_named([each]) for each in tables):
            needs += [
                f"has_column_privilege(%(role)s, '{table}', '{column}', '{privilege}')"
                for column in columns
            ] or [f"has_table_privilege(%(role)s, '{table}', '{privilege}')"]
    return _holds(connection, f"SELECT {' AND '.join(needs)}", role=role)


def _holds(connection: _Connection, query: str, **parameters: object) -> bool:
    return connection.execute(query, parameters).fetchone() == (True,)


def _check_tools_role(connection: _Connection, role: str) -> None:
    replicas = [name for name, is_replica in connection.execute(_WRITERS) if is_replica]
    _check(connection, role, *replicas, *_READERS)


def _check(connection: _Connection, role: str, *others: str) -> None:
    mighty = connection.execute(_IS_MIGHTY, {"role": role, "others": list(others)}).fetchone()
    if mighty == (None,):
        raise GatewayError(f"There is no database role {role!r}. Make it with CREATE ROLE first.")
    if mighty != (False,):
        raise GatewayError(
            f"The role {role!r} could get round any limit. It must own neither the database nor "
            "the schema, be no superuser, lack CREATEROLE, BYPASSRLS and pg_write_all_data, and "
            "belong to no role that has those. The tools' role must also lack REPLICATION, and "
            f"neither be nor belong to the gateway's role or any of {', '.join(_READERS)}."
        )


def _reset(connection: _Connection, role: str) -> None:
    _run(connection, "REVOKE ALL ON ALL TABLES IN SCHEMA effect_gateway FROM {}, PUBLIC", role)
    _run(connection, "REVOKE ALL ON SCHEMA effect_gateway FROM {}, PUBLIC", role)
    _run(connection, "GRANT USAGE ON SCHEMA effect_gateway TO {}", role)


def _empower(connection: _Connection, role: str) -> None:
    _reset(connection, role)
    for statement in (
        f"GRANT {_EVERYTHING} ON ALL TABLES IN SCHEMA effect_gateway TO {{}}",
        f"ALTER DEFAULT PRIVILEGES IN SCHEMA effect_gateway GRANT {_EVERYTHING} ON TABLES TO {{}}",
        *(f"REVOKE {what} ON {_named(on)} FROM {{}}" for what, on in _WITHHELD.items()),
    ):
        _run(connection, statement, role)


def _confine(connection: _Connection, role: str) -> None:
    _reset(connection, role)
    for what, on in _OF_TOOLS.items():
        _run(connection, f"GRANT {what} ON {_named(on)} TO {{}}", role)
    _run(connection, _IN_HAND)
    _run(connection, "GRANT EXECUTE ON FUNCTION effect_gateway.effect_in_hand TO {}", role)


def _set_policies(connection: _Connection) -> None:
    """Once there is row security it stays: without it, a tools' role could write any effect."""
    found = {(table, name): sorted(roles) for table, name, roles in connection.execute(_POLICIES)}
    writers = sorted(connection.execute(_WRITERS))
    replicas = [role for role, is_replica in writers if is_replica]
    tools = [role for role, is_replica in writers if not is_replica]
    if not tools and not found:
        return
    for table, rows in _ROWS_OF_TOOLS.items():
        for name, roles, rule in (
            ("replicas", replicas, "USING (true)"),
            ("sql_tools", tools, rows),
        ):
            if roles and found.get((table, name)) != roles:
                on, to = _named([table]), ", ".join(["{}"] * len(roles))
                _run(connection, f"ALTER TABLE {on} ENABLE ROW LEVEL SECURITY")
                _run(connection, f"DROP POLICY IF EXISTS {name} ON {on}")
                _run(connection, f"CREATE POLICY {name} ON {on} TO {to} {rule}", *roles)


def _named(tables: list[str]) -> str:
    return ", ".join(f"effect_gateway.{table}" for table in tables)


def _run(connection: _Connection, statement: str, *roles: str) -> None:
    names: list[Composable] = [Identifier(role) for role in roles]
    connection.execute(SQL(statement).format(*names))
