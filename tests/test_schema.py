"""Migrations, and what `serve` does about a schema that is not its own."""

import psycopg
import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from gateway.bundled import MIGRATIONS
from gateway.model.effect import Effect
from gateway.store import migrate, schema
from gateway.store.database import Endpoint
from gateway.store.migrate import SchemaError, ensure_schema

CATALOGUE = """
select conrelid::regclass::text, conname, pg_get_constraintdef(oid) from pg_constraint
where connamespace = 'effect_gateway'::regnamespace and conrelid::regclass::text !~ 'alembic'
union select tablename, indexname, indexdef from pg_indexes
where schemaname = 'effect_gateway' and tablename !~ 'alembic'
"""


def at_first_version(endpoint):
    config = Config()
    config.set_main_option("script_location", str(MIGRATIONS))
    with migrate.connect(endpoint) as config.attributes["connection"]:
        command.upgrade(config, "0001")
    return endpoint


def test_the_migrations_build_the_schema_that_the_code_declares(new_database):
    migrated, declared = Endpoint(new_database()), Endpoint(new_database())
    ensure_schema(migrated, upgrade=False)
    with migrate.connect(declared) as connection:
        connection.exec_driver_sql(f"create schema {schema.SCHEMA}")
        schema.metadata.create_all(connection)
        wanted = set(connection.exec_driver_sql(CATALOGUE))
    with migrate.connect(migrated) as connection:
        options = {"include_schemas": True, "version_table_schema": schema.SCHEMA}
        assert (
            compare_metadata(MigrationContext.configure(connection, opts=options), schema.metadata)
            == []
        )
        assert set(connection.exec_driver_sql(CATALOGUE)) == wanted
    assert ensure_schema(migrated, upgrade=True) == schema.VERSION


def test_a_command_on_a_current_schema_does_not_load_alembic(deploy):
    deployment = deploy("", replicas=0, environment={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = deployment.cli("grants", "list").stderr
    assert "gateway.store.migrate" in imported and "alembic" not in imported


def test_an_effect_is_stored_whole():
    assert set(schema.effects.columns.keys()) == set(Effect.__struct_fields__)


def test_two_that_start_together_on_an_empty_database_both_serve(deploy, new_database):
    deployment = deploy("", replicas=0)
    deployment.sql("drop schema effect_gateway cascade")
    assert all(replica.ready() for replica in deployment.start(2))
    assert deployment.sql("select count(*) from effect_gateway.gateway") == [(1,)]


def test_an_older_schema_waits_for_migrate_and_a_newer_one_for_an_upgrade(deploy):
    deployment = deploy("", replicas=0)
    deployment.sql("drop schema effect_gateway cascade")
    endpoint = at_first_version(Endpoint(deployment.database_url))
    assert (
        "effect-gateway migrate"
        in deployment.cli("serve", "--listen", "127.0.0.1:0", status=1).stderr
    )
    assert "it was at 0001" in deployment.cli("migrate").stderr

    deployment.sql("update effect_gateway.alembic_version set version_num = '9999'")
    for upgrade in (False, True):
        with pytest.raises(SchemaError, match=r"newer than this release.*Upgrade effect-gateway"):
            ensure_schema(endpoint, upgrade=upgrade)


def test_the_database_refuses_a_released_effect_that_is_in_doubt(gateway, agent):
    agent.call("api/t")
    with pytest.raises(psycopg.errors.CheckViolation, match="effects_doubt"):
        gateway.sql(
            "update effect_gateway.effects set state = 'released', doubt = true where caller = %s",
            [agent.name],
        )
