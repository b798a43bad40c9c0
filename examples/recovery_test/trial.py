"""What a trial runs on: a gateway, the tool, a token issuer, and worker processes."""

import json
import multiprocessing
import sys
import threading
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from sqlalchemy import create_engine, func, select

from effect_client.receiver.testing import Gateway, Rig, RigError
from examples.recovery_test import tool, worker
from examples.recovery_test.worker import CRASH, PATIENCE_SECONDS, Job

_ROOT = Path(__file__).parents[2]
_SETTINGS = """\
recovery = "receiver"
retention_days = {retention_days}

[oidc.test]
issuer = "{issuer}"
jwks_url = "{issuer}/keys.json"
audience = "crm"
"""

# Each worker is forked from a process that has imported the libraries and done nothing else.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([worker.__name__])


@dataclass(frozen=True)
class Observed:
    effects: int
    preparations: int
    outcome: str


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


class Site(ExitStack):
    def set_up(self, folder: Path, retention_days: float) -> None:
        self.folder, self._key = folder, ec.generate_private_key(ec.SECP256R1())
        (public := folder / "issuer").mkdir(parents=True)
        jwk = jwt.algorithms.ECAlgorithm.to_jwk(self._key.public_key(), as_dict=True)
        (public / "keys.json").write_text(json.dumps({"keys": [jwk | {"kid": "test"}]}))
        files = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=public))
        threading.Thread(target=self.enter_context(files).serve_forever, daemon=True).start()
        self.callback(files.shutdown)
        self.issuer = f"http://127.0.0.1:{files.server_port}"

        settings = _SETTINGS.format(retention_days=retention_days, issuer=self.issuer)
        gateway = self.enter_context(Gateway(folder, "crm", settings, "attach_seconds = 1"))
        url = f"sqlite:///{folder / 'crm.db'}"
        serve = ["uvicorn", "--factory", f"{tool.__name__}:build", "--port", "{port}"]
        self.rig = self.enter_context(
            Rig(gateway, [sys.executable, "-m", *serve], env={"CRM_DATABASE_URL": url}, cwd=_ROOT)
        )
        self.crm = create_engine(url)
        self.callback(self.crm.dispose)

    def token(self, subject: str, seconds_left: int) -> str:
        expiry = int(time.time()) + seconds_left
        claims = {"iss": self.issuer, "aud": "crm", "sub": subject, "exp": expiry}
        return jwt.encode(claims, self._key, "ES256", {"kid": "test"})


class Trial:
    """One claim, with a caller and checkpoints of its own."""

    def __init__(self, site: Site, **options: Any) -> None:
        self.site, self.rig, claim = site, site.rig, uuid.uuid4().hex
        self.rig.new_caller()
        (folder := site.folder / claim).mkdir()
        self.job = Job(claim, folder, self.rig.gateway.url, self.rig.token, self.rig.tool.url)
        self.job = replace(self.job, **options)

    def crash(self, when: str, **options: Any) -> None:
        """Run a first worker until it exits in mid-node."""
        self._run([replace(self.job, crash=when, **options)], CRASH)
        self.require(self.effects == (when == "after the call"), f"a crash {when}")

    def resume(self, workers: int = 1, **options: Any) -> str:
        together = processes.Barrier(workers)
        jobs = [replace(self.job, resume=True, together=together, **options)] * workers
        return " + ".join(sorted(self._run(jobs, 0)))

    def require(self, condition: bool, what: str) -> None:
        if not condition:
            raise RigError(f"The trial did not get {what}.")

    @property
    def effects(self) -> int:
        with self.site.crm.connect() as crm:
            count = select(func.count()).where(tool.callbacks.c.claim == self.job.claim)
            return crm.execute(count).scalar_one()

    def observed(self, outcome: str) -> Observed:
        self.rig.check_faults()
        preparations = (self.job.folder / "preparations").read_text().splitlines()
        return Observed(self.effects, len(preparations), outcome)

    def _run(self, jobs: list[Job], status: int) -> list[str]:
        with ExitStack() as stack:
            running = []
            for job in jobs:
                ours, theirs = map(stack.enter_context, processes.Pipe(duplex=False))
                process = processes.Process(target=worker.work, args=(job, theirs))
                process.start()
                stack.callback(process.kill)
                running.append((process, ours))
            for process, _ in running:
                process.join(2 * PATIENCE_SECONDS)
                if process.exitcode != status:
                    raise RigError(f"A worker exited with {process.exitcode}, not {status}.")
            return [ours.recv() for _, ours in running if ours.poll()]
