"""The `effect-gateway` command. Modules here import the rest late, so that --help is quick."""

import atexit
import gc
import os
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli import (
    apply,
    callers,
    demo,
    effects,
    grants,
    policy,
    recall,
    receipts,
    reconcile,
    report,
    runs,
    server,
    tickets,
    tools,
    users,
    webhooks,
)
from gateway.cli.common import CONFIG_VARIABLE, group, say
from gateway.model.errors import GatewayError

app = group("One effect per key, current authority, and a receipt for each.")
app.add_typer(server.app)
app.add_typer(demo.app)
app.add_typer(callers.app, name="callers")
app.add_typer(users.app, name="users")
app.add_typer(grants.app, name="grants")
app.add_typer(apply.app)
app.add_typer(tools.app, name="tools")
app.add_typer(tickets.app, name="tickets")
app.add_typer(policy.app, name="policy")
app.add_typer(effects.app, name="effects")
app.add_typer(runs.app, name="runs")
app.add_typer(receipts.app, name="receipts")
app.add_typer(recall.app)
app.add_typer(reconcile.app)
app.add_typer(report.app)
app.add_typer(webhooks.app, name="webhooks")


def _show_version(asked: bool) -> None:
    if asked:
        print(version("effect-gateway"))
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Option(help=f"The configuration; else ${CONFIG_VARIABLE}, else ./gateway.toml."),
    ] = None,
    _: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    if context.invoked_subcommand != "serve":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    if config is not None:
        os.environ[CONFIG_VARIABLE] = str(config)


def main() -> None:
    # Importing makes many objects and little garbage, and the exit frees them all anyway.
    gc.set_threshold(20_000, 20, 20)
    atexit.register(gc.freeze)
    try:
        app(_config_first(sys.argv[1:]), prog_name="effect-gateway")
    except GatewayError as error:
        say(f"error: {error}")
        sys.exit(1)


def _config_first(arguments: list[str]) -> list[str]:
    """Let --config stand after the command too, where most people type it."""
    for index, argument in enumerate(arguments):
        end = index + (2 if argument == "--config" else 1)
        if argument.partition("=")[0] == "--config" and end <= len(arguments):
            return [*arguments[index:end], *arguments[:index], *arguments[end:]]
    return arguments
