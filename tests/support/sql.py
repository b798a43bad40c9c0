"""One statement, on a connection of its own; and a login for SQL tools."""

import psycopg
from psycopg.conninfo import make_conninfo

TOOLS_ROLE = TOOLS_PASSWORD = "test_tools"

_TOOLS_LOGIN = f"""
do $$ begin
    create role {TOOLS_ROLE} login password '{TOOLS_PASSWORD}';
exception when duplicate_object then null;
end $$;
grant all on all tables in schema public to {TOOLS_ROLE};
grant all on all sequences in schema public to {TOOLS_ROLE};
alter default privileges in schema public grant all on tables to {TOOLS_ROLE};
alter default privileges in schema public grant all on sequences to {TOOLS_ROLE}
"""


def rows(url, query, parameters=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, parameters)
        return cursor.fetchall() if cursor.description is not None else []


def add_tools_login(url):
    """It may use all that is, or comes to be, in the schema `public`. Returns its URL."""
    rows(make_conninfo(url, target_session_attrs="primary"), _TOOLS_LOGIN)
    return as_tools(url)


def as_tools(url):
    return make_conninfo(url, user=TOOLS_ROLE, password=TOOLS_PASSWORD)
