"""Starting `effect-gateway`. Under pytest it is forked from a process that has imported it.

Importing is most of what a start costs, and the tests make hundreds. A fork is a real process, with
its own pid, signals, exit status, folder, environment and streams, but its siblings' hash seed.
"""

import itertools
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support import kept

COMMAND = [sys.executable, "-m", "gateway.cli"]

_SERVER = Path(__file__).with_name("fork_server.py")
# Python or a library reads these as it loads, so a command that changes one starts afresh.
_READ_EARLY = ("PYTHON", "OTEL_", "SSL_", "AIOHTTP_", "LD_", "LANG", "LC_", "TZ", "TMPDIR")


class Launcher:
    """`environment` is that of the process to fork from, which starts when it is first needed."""

    # Off for the benchmarks and the long fault run, which report on the executable itself.
    forking = False

    def __init__(self, environment):
        self.environment = dict(environment)
        self._server, self._stack = None, ExitStack()
        self._lock, self._numbers = threading.RLock(), itertools.count()

    def spawn(self, arguments, cwd, env, stdout, stderr, **options):
        """The streams are paths to append to. `options` are for Popen, where it starts afresh."""
        arguments = list(map(str, arguments))
        if not self._can_fork(env):
            return execute([*COMMAND, *arguments], cwd, env, stdout, stderr, **options)
        paths = {"cwd": str(cwd), "stdout": str(stdout), "stderr": str(stderr)}
        for path in (stdout, stderr):
            path.touch()
        return Fork(self, self._ask(arguments=arguments, env=dict(env), **paths), arguments)

    def run(self, arguments, cwd, env, timeout=None, **options):
        """As subprocess.run, with its output as text. With any of its `options`, no fork."""
        command = [*COMMAND, *map(str, arguments)]
        if options or not self._can_fork(env):
            options |= {"capture_output": True, "text": True, "timeout": timeout}
            return subprocess.run(command, cwd=cwd, env=env, **options)
        with tempfile.TemporaryDirectory() as folder:
            streams = Path(folder, "stdout"), Path(folder, "stderr")
            process = self.spawn(arguments, cwd, env, *streams)
            try:
                status = process.wait(timeout)
            finally:
                process.kill()
            return subprocess.CompletedProcess(command, status, *map(Path.read_text, streams))

    def close(self):
        """Kills any fork that still runs."""
        self._stack.close()

    def _can_fork(self, env):
        if not self.forking or env is None:
            return False
        return not any(
            name.startswith(_READ_EARLY) for name, _ in env.items() ^ self.environment.items()
        )

    def _ask(self, **order):
        with self._lock:
            if self._server is None:
                self._server = self._start_server()
            number = next(self._numbers)
            print(json.dumps([number, order]), file=self._server.stdin, flush=True)
            # A test that timed out here has left its answer unread.
            for answered, answer in map(json.loads, self._server.stdout):
                if answered == number:
                    return answer
            raise RuntimeError(f"The fork server exited with {self._server.wait()}.")

    def _start_server(self):
        server = subprocess.Popen(
            [sys.executable, "-P", _SERVER, kept.folder() / "wasmtime"],
            cwd=self._stack.enter_context(tempfile.TemporaryDirectory()),
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # it outlives Ctrl-C, to answer the fixtures that clean up
        )
        return self._stack.enter_context(server)


class Fork:
    """The part of Popen that a process without pipes needs."""

    def __init__(self, launcher, pid, arguments):
        self._launcher, self.pid, self.args = launcher, pid, arguments
        self.returncode = None

    def poll(self):
        with self._launcher._lock:
            if self.returncode is None:
                self.returncode = self._launcher._ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=None):
        give_up = math.inf if timeout is None else time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > give_up:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        # Until it is polled, its pid cannot go to another process.
        with self._launcher._lock:
            if self.poll() is None:
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def execute(command, cwd, env, stdout, stderr, **options):
    with stdout.open("ab") as output, stderr.open("ab") as errors:
        return subprocess.Popen(command, cwd=cwd, env=env, stdout=output, stderr=errors, **options)
