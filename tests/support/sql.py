"""One statement, on a connection of its own."""

import psycopg


def rows(url, query, parameters=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, parameters)
        return cursor.fetchall() if cursor.description is not None else []
