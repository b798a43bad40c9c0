"""effect-gateway init, check, serve, psql and migrate"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli import common
from gateway.cli.common import Reason, actor, say
from gateway.web.server.hangups import Hangups

if TYPE_CHECKING:
    from gateway.config.settings import Config

app = common.group("")


@app.command()
def init(
    upstream: Annotated[str | None, typer.Option(metavar="URL", help="Your API.")] = None,
    openapi: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its description, to import its writes.")
    ] = None,
    mcp: Annotated[
        str | None, typer.Option(metavar="URL", help="Your MCP server, or its command in quotes.")
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(
            metavar="'NAME: VALUE'", help="For --mcp or --openapi. It may hold ${VARIABLE}."
        ),
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A variable for the command of --mcp.")
    ] = None,
    tool: Annotated[str, typer.Option(help="The name to serve it under.")] = "api",
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:8470",
) -> None:
    """Write gateway.toml, make a first caller and grant, and print a call to try."""
    from gateway.cli.init import set_up

    if mcp and (upstream or openapi):
        raise typer.BadParameter("Give either --upstream or --openapi, or --mcp.")
    if not mcp and (env or (header and not openapi)):
        raise typer.BadParameter("--env goes with --mcp, and --header with --mcp or --openapi.")
    set_up(common.config_path(), upstream, tool, listen, mcp, header or (), env or (), openapi)


@app.command()
def check(
    database: Annotated[
        bool, typer.Option("--database", help="Also check the database, grants and SQL statements.")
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
    read_back: Annotated[
        str | None,
        typer.Option(metavar="'GET /PATH'", help="A read that shows the sample's effect."),
    ] = None,
    bad_data: Annotated[
        str | None, typer.Option(help="A body that the tool refuses, to try its rules; or @FILE.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Cause the effects without asking.")] = False,
) -> None:
    """Check gateway.toml, and show the actions that it defines. Only --tool calls a tool."""
    from gateway.check import undos
    from gateway.check.config import actions, check_database, check_files
    from gateway.telemetry import tracing

    config = common.configuration(need_secrets=True)
    if database:
        _tell_of_grants(config)
    check_files(config)
    tracing.exporters()
    if database:
        with common.database(config, may_migrate=False) as endpoint:
            for warning in common.run_at(config, endpoint, check_database):
                say(f"warning: {warning}")
    if tool is not None:
        from gateway.cli import check_tool

        check_tool.try_tool(config, tool, request, header or [], data, read_back, yes, bad_data)
    elif request or data or header or read_back or bad_data:
        raise typer.BadParameter("A sample request needs --tool.")
    common.print_table(("action", "match", "key", "recovery"), actions(config))
    if checked := undos.undos(config):
        print()
        rows = [(each.action, each.undoes, each.request, each.recovery) for each in checked]
        common.print_table(("undo", "of", "request", "recovery"), rows)
    for warning in undos.warnings(checked):
        say(f"warning: {warning}")
    for name, each in config.tools.items():
        for setting, certain in each.credentials.settings.items():
            where = "every answer" if certain else "failures only; see `redact`"
            say(f"tools.{name}.{setting} is redacted from {where}.")
        for variable in each.credentials.plain_variables:
            say(f"tools.{name}: ${{{variable}}} is not taken for a credential; see `redact`.")
    for name, address in config.tool_addresses.items():
        say(f"tools.{name} is also served at / on {address}.")
    if observed := config.observed_actions:
        say(f"warning: only observed, with nothing enforced: {', '.join(observed)}")
    say(f"{common.config_path()} is valid.")


def _tell_of_grants(config: "Config") -> None:
    """Before any check that an upgrade can fail, so that an operator reads it before `migrate`."""
    from gateway.admin import grant_warnings
    from gateway.store.postgres.locate import locate

    with locate(config.server) as endpoint:
        warnings = common.run_at(config, endpoint, grant_warnings.on_upgrading)
    if warnings:
        say("These grants bind each other. In release 0.1.0, any one grant sufficed:")
    for warning in warnings:
        say(f"warning: {warning}")


@app.command()
def serve(
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Instead of server.listen.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Replicas to run on the same ports. Linux only.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve HTTPS with this PEM chain.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Require client certificates from this CA.")
    ] = None,
    confirm_key_change: Annotated[
        bool,
        typer.Option(
            "--confirm-key-change", help="Accept an edit that changes keys or lifts limits."
        ),
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Also reload whenever gateway.toml changes.")
    ] = False,
    reason: Reason = None,
) -> None:
    """Run the gateway. SIGHUP reloads gateway.toml, and SIGTERM or Ctrl-C drains it."""
    hangups = Hangups()

    from gateway.check.serving import accept
    from gateway.telemetry import logs, tracing
    from gateway.web.server import listeners
    from gateway.web.server.config_file import ConfigFile
    from gateway.web.server.reload import Reloader
    from gateway.web.server.serve import run

    options = {
        "workers": workers,
        "tls_cert_file": tls_cert and tls_cert.absolute(),
        "tls_key_file": tls_key and tls_key.absolute(),
        "tls_client_ca_file": tls_client_ca and tls_client_ca.absolute(),
    }
    file = ConfigFile(common.config_path(), options, listen)
    version = file.read()
    config = version.config
    if config.server.workers > 1 and sys.platform != "linux":
        raise typer.BadParameter("Only Linux spreads one port's connections over workers.")
    logs.configure(config.telemetry)
    tracing.exporters()
    with (
        listeners.bound(config, listen) as ports,
        common.database(config) as endpoint,
    ):
        common.run_at(config, endpoint, lambda it: accept(it, actor(reason), confirm_key_change))
        run(Reloader(file, version, ports, endpoint, actor(None), hangups, watch))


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
def migrate(
    gateway_role: Annotated[
        str | None, typer.Option(metavar="ROLE", help="Give it the least that replicas need.")
    ] = None,
    tools_role: Annotated[
        str | None, typer.Option(metavar="ROLE", help="Give it the least that SQL tools need.")
    ] = None,
) -> None:
    """Bring the database's schema to this release's version."""
    from gateway.store.postgres.locate import locate
    from gateway.store.schema import privileges
    from gateway.store.schema.migrate import ensure_schema

    with locate(common.configuration().server) as endpoint:
        before = ensure_schema(endpoint, upgrade=True)
        after = ensure_schema(endpoint, upgrade=False)
        change = "" if before == after else f"; it was {f'at {before}' if before else 'absent'}"
        say(f"The schema is at version {after}{change}.")
        if before is not None and before < "0006":
            say("Run `effect-gateway check --database` to see which grants decide differently.")
        if gateway_role or tools_role:
            privileges.grant(endpoint, gateway_role, tools_role)
            say(f"Set the privileges of {' and '.join(filter(None, (gateway_role, tools_role)))}.")
