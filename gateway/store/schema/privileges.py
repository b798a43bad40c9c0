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
from gateway.store.postgres.database import Transaction
from gateway.store.postgres.endpoint import Endpoint
from gateway.store.schema import migrate
from gateway.store.schema.tables import effects

_EVERYTHING = "SELECT, INSERT, UPDATE, DELETE"
# What replicas may not do. Only `receipts restore`, which the owner runs, deletes an effect.
_WITHHELD = {
    "INSERT, UPDATE, DELETE": ["alembic_version"],
    "UPDATE, DELETE": ["added_keys", "receipts", "log_stretches", "log_nodes", "log_labels"],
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
    "SELECT (id)": ["revoked_users"],
    "SELECT (id, ended_at, lease_until)": ["owners"],
    "INSERT": ["effects", "payloads", "receipts"],
    # By column, since UPDATE on a whole table allows any lock on it.
    f"UPDATE ({', '.join(effects.columns.keys())})": ["effects"],
}

_OWN = "(SELECT effect_gateway.effect_in_hand())"
# In the order in which a write locks them.
_ROWS_OF_TOOLS = {
    "effects": f"USING (id = {_OWN}) WITH CHECK (id = {_OWN} AND state = 'succeeded')",
    "payloads": f"WITH CHECK (effect_id = {_OWN})",
    "receipts": f"WITH CHECK (effect_id = {_OWN} AND type = 'succeeded')",
}

_CREATE_SCOPE_FUNCTION = """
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
_IS_TOO_PRIVILEGED = """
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

# The role, and each that it can become with SET ROLE.
_SELVES = "selves AS (SELECT oid AS self FROM pg_roles WHERE pg_has_role(%(role)s, oid, 'MEMBER'))"

_COLUMNS = """
SELECT relname::text, attname::text FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
WHERE relnamespace = 'effect_gateway'::regnamespace AND relkind = 'r'
  AND attnum > 0 AND NOT attisdropped
"""

# By column. A privilege on a whole table that no tool may have is a row with no column.
_HELD = f"""
WITH {_SELVES}, columns (name, attribute) AS ({_COLUMNS})
SELECT name, attribute, privilege
FROM selves, columns, unnest('{{SELECT, INSERT, UPDATE, REFERENCES}}'::text[]) privilege
WHERE has_column_privilege(self, format('effect_gateway.%%I', name), attribute, privilege)
UNION
SELECT name, NULL, NULL FROM selves, columns
WHERE has_table_privilege(
    self, format('effect_gateway.%%I', name), 'UPDATE, DELETE, TRUNCATE, TRIGGER'
)
"""

_HAS_ROW_SECURITY = """
SELECT bool_and(relrowsecurity AND EXISTS (
    SELECT FROM pg_policy WHERE polrelid = c.oid AND polname = 'sql_tools'
    AND (SELECT oid FROM pg_roles WHERE rolname = %(role)s) = ANY(polroles)
))
FROM pg_class c WHERE relnamespace = 'effect_gateway'::regnamespace AND relname = ANY(%(tables)s)
"""

# Functions that it can call or trigger, and that run as a role which may change our records.
_FUNCTIONS = f"""
WITH {_SELVES}
SELECT DISTINCT oid::regprocedure::text FROM pg_proc p, selves
WHERE prosecdef AND prorettype <> 'event_trigger'::regtype
  AND has_table_privilege(proowner, 'effect_gateway.grants', 'INSERT')
  AND oid <> 'effect_gateway.effect_in_hand'::regproc
  AND NOT EXISTS (
      SELECT FROM pg_depend WHERE (classid, objid, deptype) = (p.tableoid, p.oid, 'e')
  )
  AND (
      has_function_privilege(self, oid, 'EXECUTE')
      AND has_schema_privilege(self, pronamespace, 'USAGE')
      OR EXISTS (
          SELECT FROM pg_trigger WHERE tgfoid = p.oid AND (
              has_any_column_privilege(self, tgrelid, 'INSERT, UPDATE')
              OR has_table_privilege(self, tgrelid, 'DELETE, TRUNCATE')
          )
      )
  )
"""

# A foreign key's action runs a table's triggers as that table's owner.
_CASCADES = f"""
WITH RECURSIVE {_SELVES}, actions AS (
    SELECT confrelid AS parent, conrelid AS child, confupdtype IN ('c', 'n', 'd') AS on_update
    FROM pg_constraint WHERE confupdtype IN ('c', 'n', 'd') OR confdeltype IN ('c', 'n', 'd')
), reached AS (
    SELECT child FROM actions, selves WHERE has_table_privilege(self, parent, 'DELETE')
        OR on_update AND has_any_column_privilege(self, parent, 'UPDATE')
    UNION
    SELECT actions.child FROM reached JOIN actions ON parent = reached.child
)
SELECT oid::regclass::text FROM pg_class c JOIN reached ON child = oid
WHERE has_table_privilege(relowner, 'effect_gateway.grants', 'INSERT')
  AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal)
"""

# Our tables, and the views and rules that lead to them, at any depth.
OVER_OUR_TABLES = """
WITH RECURSIVE over_ours (oid) AS (
    SELECT oid FROM pg_class WHERE relnamespace = to_regnamespace('effect_gateway')
    UNION
    SELECT ev_class FROM over_ours o, pg_depend, pg_rewrite r
    WHERE (classid, objid) = (r.tableoid, r.oid)
      AND (refclassid, refobjid) = ('pg_class'::regclass, o.oid)
)
TABLE over_ours
"""

# A view reads and writes with its owner's rights.
_VIEWS = f"""
WITH {_SELVES}
SELECT DISTINCT oid::regclass::text FROM pg_class, selves
WHERE oid IN ({OVER_OUR_TABLES}) AND relnamespace <> 'effect_gateway'::regnamespace
  AND (
      has_any_column_privilege(self, oid, 'SELECT, INSERT, UPDATE')
      OR has_table_privilege(self, oid, 'DELETE')
  )
"""

# There it could put a function that our own statements would take for one of PostgreSQL's.
_PLACES = f"""
WITH {_SELVES}
SELECT format('SCHEMA %%I', name) FROM selves, unnest(%(path)s::text[]) name
WHERE has_schema_privilege(self, name, 'CREATE')
UNION
SELECT format('DATABASE %%I', current_database()) FROM selves
WHERE has_database_privilege(self, current_database(), 'CREATE')
"""

_WAYS_ROUND = {
    _FUNCTIONS: (
        "these SECURITY DEFINER functions: {}. Give each an owner that has no rights in the schema "
        "effect_gateway, with ALTER FUNCTION ... OWNER TO. If no tool needs one, REVOKE EXECUTE ON "
        "FUNCTION ... FROM PUBLIC."
    ),
    _CASCADES: (
        "the triggers of these tables, which a foreign key runs as their owner: {}. Give each an "
        "owner that has no rights in the schema effect_gateway, with ALTER TABLE ... OWNER TO."
    ),
    _VIEWS: "these views or rules: {}. REVOKE ALL on each from that role and from PUBLIC.",
    _PLACES: "what it may create in {}. REVOKE CREATE on each from that role and from PUBLIC.",
}

_Connection = Connection[tuple[Any, ...]]


def grant(endpoint: Endpoint, gateway_role: str | None, tools_role: str | None) -> None:
    """As the owner. Run again, it locks no table, so it is safe beside running replicas."""
    with migrate.in_turn(endpoint) as connection:
        if not _holds(connection, _IS_OWNER):
            raise GatewayError("Only the schema's owner gives privileges. Connect as that role.")
        if gateway_role is not None:
            _check(connection, gateway_role)
            _grant_to_replicas(connection, gateway_role)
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
        parameters = {"role": role, "path": _search_path(connection)}
        for query, way in _WAYS_ROUND.items():
            if names := sorted(name for (name,) in connection.execute(query, parameters)):
                through = way.format(", ".join(names))
                raise GatewayError(
                    f"The role {role!r} could reach the gateway's records through {through}"
                )


def scope_to_effect(tx: Transaction, claimed: Effect) -> None:
    """Let a SQL tool's session settle this effect. As parameters, which no other session sees."""
    tx.queue(_SHOW, claimed.id, (claimed.salt or b"").hex())


def _search_path(connection: _Connection) -> list[str]:
    """The schemas that a replica's statements search. This transaction has set that path aside."""
    with connection.transaction(force_rollback=True):
        connection.execute("SET LOCAL search_path TO DEFAULT")
        [(schemas,)] = connection.execute("SELECT pg_catalog.current_schemas(false)")
    return list(schemas)


def _is_confined(connection: _Connection, role: str) -> bool:
    """It has exactly what this release's statements need, and writes only under row security."""
    columns, needed = connection.execute(_COLUMNS).fetchall(), set()
    for what, tables in _OF_TOOLS.items():
        privilege, *named = re.findall(r"\w+", what)
        needed |= {
            (table, column, privilege)
            for table, column in columns
            if table in tables and (column in named or not named)
        }
    return set(connection.execute(_HELD, {"role": role})) == needed and _holds(
        connection, _HAS_ROW_SECURITY, role=role, tables=list(_ROWS_OF_TOOLS)
    )


def _holds(connection: _Connection, query: str, **parameters: object) -> bool:
    return connection.execute(query, parameters).fetchone() == (True,)


def _check_tools_role(connection: _Connection, role: str) -> None:
    replicas = [name for name, is_replica in connection.execute(_WRITERS) if is_replica]
    _check(connection, role, *replicas, *_READERS)


def _check(connection: _Connection, role: str, *others: str) -> None:
    privileged = connection.execute(
        _IS_TOO_PRIVILEGED, {"role": role, "others": list(others)}
    ).fetchone()
    if privileged == (None,):
        raise GatewayError(f"There is no database role {role!r}. Make it with CREATE ROLE first.")
    if privileged != (False,):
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


def _grant_to_replicas(connection: _Connection, role: str) -> None:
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
    _run(connection, _CREATE_SCOPE_FUNCTION)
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
