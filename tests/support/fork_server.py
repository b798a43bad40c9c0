"""A process that imports the gateway once, and forks an `effect-gateway` command when asked.

Orders come on standard input and answers go to standard output, as lines of JSON.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import typer.main
import wasmtime

# Only what most commands or every replica import. The rest is imported late, as it is for users.
PRELOADED = (
    "alembic.command",  # here, unlike for users, many commands meet an empty database
    "gateway.cli.main",
    "gateway.config.load",
    "gateway.check.config",
    "gateway.store.postgres.locate",
    "gateway.store.schema.migrate",
    "gateway.web.app",
    "gateway.web.server.serve",
    "uvloop",
)

_statuses = []


def cache_compiled_policies(folder):
    """Turn on Wasmtime's own cache, so that each replica does not compile the same bytes anew."""
    settings = Path.cwd() / "wasmtime.toml"
    settings.write_text(f"[cache]\ndirectory = {json.dumps(folder)}\n")

    class Config(wasmtime.Config):
        def __init__(self):
            super().__init__()
            self.cache = str(settings)

    wasmtime.Config = Config


def serve():
    """Returns only in a child, with its order. A child stays a zombie until it is polled."""
    children = set()
    for line in sys.stdin:
        number, order = json.loads(line)
        if "poll" in order:
            ended, status = os.waitpid(order["poll"], os.WNOHANG)
            children.discard(ended)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif answer := os.fork():
            children.add(answer)
        else:
            return order
        print(json.dumps([number, answer]), flush=True)
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    sys.exit()


def become(arguments, cwd, env, stdout, stderr):
    for number, (path, mode) in enumerate([(os.devnull, "rb"), (stdout, "ab"), (stderr, "ab")]):
        with Path(path).open(mode) as stream:
            os.dup2(stream.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    try:
        runpy.run_module("gateway.cli", run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        _statuses.append(ending.code)
        raise


def end_early():
    """After its threads and exit handlers. Freeing each object would copy every shared page."""
    if _statuses and isinstance(_statuses[0], int):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(_statuses[0])


if __name__ == "__main__":
    gc.disable()
    atexit.register(end_early)  # before any other, so that it runs last
    cache_compiled_policies(sys.argv[1])
    for name in PRELOADED:
        import_module(name)
    # They depend on no setting, and building them is most of what a replica's start costs.
    app = import_module("gateway.web.app")
    app.routes = cache(app.routes)
    app.routes()
    typer.main.get_command = cache(typer.main.get_command)
    typer.main.get_command(import_module("gateway.cli.main").app)
    gc.freeze()  # or each child's collector would copy every page
    gc.enable()
    become(**serve())
