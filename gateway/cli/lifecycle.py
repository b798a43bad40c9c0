"""effect-gateway init, check, serve, psql and migrate"""

import logging
from typing import Annotated

import typer

from gateway.cli import common
from gateway.cli.common import Reason, act, say

app = common.group("")

Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Instead of server.listen.")]


@app.command()
def init(
    upstream: Annotated[str | None, typer.Option(metavar="URL", help="Your API.")] = None,
    mcp: Annotated[
        str | None, typer.Option(metavar="URL", help="Your MCP server, or its command in quotes.")
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="'NAME: VALUE'", help="For --mcp. A value may hold ${VARIABLE}."),
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A variable for the command of --mcp.")
    ] = None,
    tool: Annotated[str, typer.Option(help="The name to serve it under.")] = "api",
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:8470",
) -> None:
    """Write gateway.toml, make a first caller and grant, and print a call to try."""
    from gateway.cli import first_run

    if (mcp and upstream) or ((header or env) and not mcp):
        raise typer.BadParameter("Give either --upstream, or --mcp with any --header or --env.")
    first_run.set_up(common.config_path(), upstream, tool, listen, mcp, header or (), env or ())


@app.command()
def check(
    database: Annotated[
        bool, typer.Option("--database", help="Also try the database and each SQL statement.")
    ] = False,
    tool: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Try this tool's recovery mode. Causes real effects."),
    ] = None,
    request: Annotated[
        str | None, typer.Option(metavar="'METHOD /PATH'", help="The sample for --tool.")
    ] = None,
    data: Annotated[
        str, typer.Option(help="Its body, or @FILE. {unique} becomes a new value for each effect.")
    ] = "",
    header: Annotated[list[str] | None, typer.Option(metavar="'NAME: VALUE'")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Cause the effects without asking.")] = False,
) -> None:
    """Check gateway.toml, and show the actions that it defines. Only --tool calls a tool."""
    from gateway.engine import inspection

    config = common.configuration(need_secrets=True)
    inspection.check_files(config)
    if database:
        with common.database(config) as endpoint:
            common.run_at(config, endpoint, inspection.check_database)
    if tool is not None:
        from gateway.cli import trial

        trial.try_tool(config, tool, request, header or [], data, yes)
    elif request or data or header:
        raise typer.BadParameter("A sample request needs --tool.")
    common.print_table(("action", "match", "key", "recovery"), inspection.actions(config))
    say(f"{common.config_path()} is valid.")


@app.command()
def serve(
    listen: Listen = None,
    confirm_key_change: Annotated[
        bool,
        typer.Option("--confirm-key-change", help="Accept that old retries would be new effects."),
    ] = False,
    reason: Reason = None,
) -> None:
    """Run the gateway. SIGTERM or Ctrl-C drains it."""
    import uvloop

    from gateway.engine import business_keys, inspection, ticket_keys
    from gateway.web import server

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("alembic").setLevel(logging.WARNING)
    config = common.configuration(need_secrets=True)
    inspection.check_files(config)
    with (
        server.bind(listen or config.server.listen) as listener,
        common.database(config) as endpoint,
    ):
        common.run_at(
            config,
            endpoint,
            lambda office: business_keys.register(office, act(reason), confirm_key_change),
        )
        common.run_at(config, endpoint, lambda office: ticket_keys.register(office, act(reason)))
        uvloop.run(server.serve(config, endpoint, listener))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def psql(context: typer.Context) -> None:
    """Open the gateway's database in psql, to make a SQL tool's tables. Arguments are psql's."""
    import os
    import signal
    import subprocess

    from psycopg.conninfo import make_conninfo

    from gateway.store.embedded import binaries

    with common.database(common.configuration()) as endpoint:
        parameters = endpoint.parameters()
        # Anyone can read a command line.
        secret = {"PGPASSWORD": parameters.pop("password")} if "password" in parameters else {}
        command = [str(binaries() / "psql"), "--dbname", make_conninfo(**parameters), *context.args]
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is psql's
        raise typer.Exit(subprocess.call(command, env=os.environ | secret))


@app.command()
def migrate() -> None:
    """Bring the database's schema to this release's version."""
    from gateway.store.location import locate
    from gateway.store.migrate import ensure_schema

    with locate(common.configuration().server) as endpoint:
        before = ensure_schema(endpoint, upgrade=True)
        after = ensure_schema(endpoint, upgrade=False)
    change = "" if before == after else f"; it was {f'at {before}' if before else 'absent'}"
    say(f"The schema is at version {after}{change}.")
