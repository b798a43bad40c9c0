"""A real OPA server."""

import subprocess

import httpx

from tests.support.ports import ReservedPort
from tests.support.programs import program
from tests.support.waiting import until


class OpaServer:
    def __init__(self, *arguments, tls=None):
        self._port = ReservedPort()
        address = f"127.0.0.1:{self._port.number}"
        self.url = f"http{'s' if tls else ''}://{address}"
        self._command = [program("opa"), "run", "--server", "--skip-version-check"]
        self._command += ["--addr", address, "--log-level", "error", *map(str, arguments)]
        self._http = httpx.Client(base_url=self.url, trust_env=False, verify=tls or True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._http.close()
        self._port.close()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def load(self, name, rego):
        response = self._http.put(f"/v1/policies/{name}", content=rego)
        assert response.is_success, response.text

    def _answers(self):
        assert self.process.poll() is None
        try:
            return bool(self._http.get("/health"))
        except httpx.TransportError:
            return False
