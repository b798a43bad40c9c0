"""Migrations, and what `serve` does about a schema that is not its own."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal

import psycopg
import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from msgspec.structs import replace

from gateway.bundled import MIGRATIONS
from gateway.model import receipts
from gateway.model.change import Change, receipt_of
from gateway.model.effect import Binding, Charge, Effect, Terms, new_id
from gateway.model.states import State
from gateway.store import effects
from gateway.store.postgres.database import Database
from gateway.store.postgres.endpoint import Endpoint
from gateway.store.schema import migrate, tables
from gateway.store.schema.migrate import SchemaError, ensure_schema
from tests.support.sql import rows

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
        connection.exec_driver_sql(f"create schema {tables.SCHEMA}")
        tables.metadata.create_all(connection)
        wanted = set(connection.exec_driver_sql(CATALOGUE))
    with migrate.connect(migrated) as connection:
        options = {"include_schemas": True, "version_table_schema": tables.SCHEMA}
        assert (
            compare_metadata(MigrationContext.configure(connection, opts=options), tables.metadata)
            == []
        )
        assert set(connection.exec_driver_sql(CATALOGUE)) == wanted
    assert ensure_schema(migrated, upgrade=True) == tables.VERSION


def test_the_busy_tables_are_vacuumed_early_unless_an_operator_has_said_when(new_database):
    endpoint = at_first_version(Endpoint(url := new_database()))
    rows(url, "alter table effect_gateway.payloads set (autovacuum_vacuum_scale_factor = 0.5)")
    ensure_schema(endpoint, upgrade=True)
    assert rows(
        url,
        "select relname::text, option_name, option_value "
        "from pg_class, pg_options_to_table(reloptions) "
        "where option_name ~ 'vacuum_vacuum_.*scale' order by 1, 2",
    ) == [
        ("effects", "autovacuum_vacuum_insert_scale_factor", "0.02"),
        ("effects", "autovacuum_vacuum_scale_factor", "0.01"),
        ("payloads", "autovacuum_vacuum_insert_scale_factor", "0.02"),
        ("payloads", "autovacuum_vacuum_scale_factor", "0.5"),
        ("receipts", "autovacuum_vacuum_insert_scale_factor", "0.02"),
    ]


def test_a_command_on_a_current_schema_does_not_load_alembic(deploy):
    deployment = deploy("", replicas=0, environment={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = deployment.cli("grants", "list").stderr
    assert "gateway.store.schema.migrate" in imported and "alembic" not in imported


def test_an_effect_is_stored_whole():
    assert set(tables.effects.columns.keys()) == set(Effect.__struct_fields__) - {
        "unreadable",
        "undone_by",
    }


def test_a_field_that_returns_to_its_default_is_stored_so(deploy):
    now = datetime(2020, 1, 1, tzinfo=UTC)
    bare = Effect(
        id=new_id(now),
        key_digest=b"k",
        caller="agent",
        tool="api",
        state=State.RELEASED,
        terms=Terms(Binding(1)),
        created_at=now,
        updated_at=now,
    )
    charges = (Charge("grant", "meter", Decimal(0)),)
    marked = replace(bare, revision=1, conflict=True, tries=3, key="k", salt=b"s", charges=charges)

    async def store_each(url):
        database = Database(Endpoint(url), 1)
        async with database.transaction() as tx:
            for effect in (bare, marked, replace(bare, revision=2)):
                receipt = receipt_of(receipts.Type.RELEASED, effect, {})
                assert await effects.write(tx, [Change(None, effect, receipt, None)]) == [True]
                assert await effects.by_id(tx, effect.id) == effect
        await database.close()

    asyncio.run(store_each(deploy("", replicas=0).database_url))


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
