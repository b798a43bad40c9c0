"""The engines that the gateway is measured beside. `make bench` installs them."""

import json
import os
import sys
from pathlib import Path

import httpx

from bench.contender import Contender
from bench.sample import require

HERE = Path(__file__).parent
INSTALLED = HERE.parent.parent / "build/peers"


class Dbos(Contender):
    name = "DBOS"
    promise = "A step runs at least once. A workflow's id is not bound to its input."

    def __init__(self, folder, database_url, tool_url):
        super().__init__()
        self._port, self._folder = self.reserve_port(), folder
        self._environment = _environment(tool_url, DATABASE_URL=database_url)
        self.url = f"http://127.0.0.1:{self._port}/tasks"

    def start(self):
        command = [sys.executable, HERE / "on_dbos.py", str(self._port)]
        self.spawn(command, self._folder / "log", self.url, env=self._environment, cwd=self._folder)


class Restate(Contender):
    promise = "A step runs at least once. A key is not bound to its payload, and is kept for a day."

    def __init__(self, folder, tool_url, partitions=None):
        super().__init__()
        self.name = "Restate" if partitions is None else f"Restate, {partitions} partition"
        self._folder = folder
        self._node, self._admin, self._ingress, self._worker = (
            f"127.0.0.1:{self.reserve_port()}" for _ in range(4)
        )
        self._environment = _environment(tool_url)
        self.url = f"http://{self._ingress}/Crm/create_task"
        settings = [
            "disable-telemetry = true",
            'log-filter = "warn"',
            'listen-mode = "tcp"',
            'node-name = "bench"',
            f"base-dir = {json.dumps(str(folder / 'data'))}",
            f'bind-address = "{self._node}"',
            f'advertised-address = "http://{self._node}"',
            *([f"default-num-partitions = {partitions}"] if partitions else []),
            f'[admin]\nbind-address = "{self._admin}"',
            f'[ingress]\nbind-address = "{self._ingress}"',
        ]
        (folder / "restate.toml").write_text("\n".join(settings))

    def start(self):
        log, (host, port) = self._folder / "log", self._worker.split(":")
        worker = [sys.executable, "-m", "granian", "--interface=asgi", "--loop=uvloop", "--no-log"]
        self.spawn(
            [*worker, f"--host={host}", f"--port={port}", "on_restate:app"],
            log,
            f"http://{self._worker}/health",
            env=self._environment,
        )
        server = next(INSTALLED.glob("node_modules/@restatedev/*/bin/restate-server"))
        command = [server, "--config-file", self._folder / "restate.toml"]
        self.spawn(command, log, f"http://{self._ingress}/restate/health")
        registered = httpx.post(
            f"http://{self._admin}/deployments",
            json={"uri": f"http://{self._worker}"},
            timeout=60,
            trust_env=False,
        )
        require(registered.is_success, f"Restate did not take its worker: {registered.text}")


def _environment(tool_url, **more):
    path = os.pathsep.join(map(str, (HERE, INSTALLED / "python")))
    return os.environ | {"PYTHONPATH": path, "TOOL_URL": f"{tool_url}/tasks", **more}
