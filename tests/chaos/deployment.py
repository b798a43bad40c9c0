"""The system under test: replicas as real processes, each behind its own relay to PostgreSQL."""

import asyncio
import os
import re
import signal
import subprocess
import time
from contextlib import ExitStack, closing, suppress

import aiohttp

from tests.chaos import plants
from tests.chaos.configuration import configuration
from tests.chaos.records import Reload
from tests.support.cluster import Cluster
from tests.support.issuer import Issuer
from tests.support.launcher import Launcher
from tests.support.ports import ReservedPort
from tests.support.relay import Relay
from tests.support.sql import add_tools_login, as_tools

NO_ANSWER = (aiohttp.ClientError, OSError, TimeoutError)

# No unique constraint, so that a duplicate shows.
_LEDGER = """
CREATE TABLE payments (
    id bigserial PRIMARY KEY,
    ref text NOT NULL,
    caller text NOT NULL,
    amount integer NOT NULL CHECK (amount % 50 <> 13),
    time timestamptz NOT NULL DEFAULT clock_timestamp()
)
"""


async def until(condition, seconds):
    """Whether the condition, a plain or an async function, came true in time."""
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if await result if asyncio.iscoroutine(result) else result:
            return True
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.03)


class Replica:
    def __init__(self, name, deployment):
        self.name = name
        self.relay = Relay(deployment.database.port)
        self.process = None
        self._port = ReservedPort()
        self._deployment = deployment
        self.url = f"http://127.0.0.1:{self._port.number}"
        self.log = deployment.folder / f"{name}.log"

    async def start(self):
        self.process = self._deployment.serve(self.url, self.relay.port, self.log)
        await self.wait_ready()

    async def wait_ready(self):
        ready = await until(self._ready, self._deployment.plan.timing.patience)
        assert ready, f"{self.name} is not ready:\n{self.log.read_text()[-3000:]}"

    async def reload(self):
        """None, or why it was refused. A frozen or draining replica would never say."""

        def said():
            return re.findall(r"(?:not reloaded, |reloaded \S+: sha256).*", self.log.read_text())

        before = len(said())
        self.process.send_signal(signal.SIGHUP)
        if not await until(lambda: said()[before:], self._deployment.plan.timing.patience):
            return "it did not say that it had reloaded"
        return None if said()[before].startswith("reloaded") else said()[before]

    async def end(self, how):
        """Returns the exit status."""
        self.process.send_signal(how)
        return await asyncio.to_thread(self.process.wait, self._deployment.plan.timing.patience)

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.relay.close()
        self._port.close()

    async def _ready(self):
        status = self.process.poll()
        assert status is None, f"{self.name} exited with {status}:\n{self.log.read_text()[-3000:]}"
        with suppress(*NO_ANSWER):
            async with self._deployment.http.get(f"{self.url}/readyz") as answer:
                return answer.status == 200
        return False


class Deployment:
    def __init__(self, plan, folder, http):
        self.plan, self.folder, self.http = plan, folder, http
        self.replicas = []
        self.mishaps, self.reloads = [], []
        self._stack = ExitStack()
        self.issuer = self._stack.enter_context(Issuer())
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("EFFECT_GATEWAY_")}
        # The copy is ours to write in, and compiling it at every start is slow.
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)
        self._environment = inherited | {"PYTHONPATH": str(folder / "source")}
        self._launcher = self._stack.enter_context(closing(Launcher(self._environment)))
        if plan.rough:
            self._launcher.forking = False  # a restart leaves as long a gap as a user's does

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for replica in self.replicas:
            replica.close()
        self._stack.close()

    async def start(self, tools_url):
        """Returns an operator's token."""
        plants.copy_source(self.folder / "source")
        for name in self.plan.plants:
            plants.apply(plants.PLANTS[name], self.folder / "source")
        self._tools_url = tools_url
        self._configure(0)
        # With this default, kill -9 loses any commit that the gateway did not itself make durable.
        self.database = self._stack.enter_context(
            Cluster(synchronous_commit="off", max_connections=300)
        )
        await self.sql(_LEDGER)
        await asyncio.to_thread(add_tools_login, self.database.url())
        self.replicas = [Replica(f"replica-{n + 1}", self) for n in range(self.plan.replicas)]
        token = await self.command("callers", "add", "operator", "--role", "operator")
        await asyncio.gather(*(replica.start() for replica in self.replicas))
        return token.strip()

    async def reload(self):
        self._configure(number := len(self.reloads) + 1)
        refusals = await asyncio.gather(*(replica.reload() for replica in self.replicas))
        self.mishaps += [f"a reload failed: {each}" for each in refusals if each]
        self.reloads.append(Reload(number, time.time()))

    def _configure(self, reloads):
        text = configuration(self.plan.timing, self._tools_url, self.issuer.url, reloads)
        (self.folder / "gateway.toml").write_text(text)

    def serve(self, url, database_port, log):
        return self._launcher.spawn(
            ["serve", "--listen", url.removeprefix("http://")],
            self.folder,
            self._environment_for(self.database.url(port=database_port)),
            log,
            log,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # so that it gets no signal but ours
        )

    async def command(self, *arguments):
        """Run `effect-gateway`, and return what it printed."""
        environment = self._environment_for(self.database.url())
        done = await asyncio.to_thread(self._launcher.run, arguments, self.folder, environment)
        if done.returncode != 0:
            raise CommandFailed(f"{' '.join(arguments)}: {(done.stdout + done.stderr)[-2000:]}")
        return done.stdout

    def _environment_for(self, url):
        return self._environment | {"DATABASE_URL": url, "TOOLS_DATABASE_URL": as_tools(url)}

    async def sql(self, query, *parameters):
        return await asyncio.to_thread(self.database.sql, query, parameters or None)

    async def all_ready(self):
        for replica in self.replicas:
            await replica.wait_ready()

    async def add_standby(self):
        return await asyncio.to_thread(self._stack.enter_context, self.database.standby())

    async def switch_to(self, standby):
        """Promote it and point the replicas at it, as a virtual address would."""
        await asyncio.to_thread(standby.promote)
        former, self.database = self.database, standby
        for replica in self.replicas:
            replica.relay.target = standby.port
        await asyncio.to_thread(former.close)

    async def drain(self, replica):
        # uvicorn ends a graceful shutdown by raising the signal again.
        status = await replica.end(signal.SIGTERM)
        if status not in (0, -signal.SIGTERM):
            self.mishaps.append(f"{replica.name} exited with {status} after SIGTERM")


class CommandFailed(Exception):
    pass
