"""nginx as the tool. Its access log is its ledger, and holds each answer that it gave."""

import json
import subprocess
from contextlib import ExitStack, closing, suppress

import httpx

from bench.sample import require
from tests.support.ports import ReservedPort
from tests.support.waiting import until

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events { worker_connections 1024; }
http {
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    log_format ledger 'ANSWER';
    access_log off;
    client_max_body_size 0;
    keepalive_requests 100000000;
    default_type application/json;
    server {
        listen 127.0.0.1:PORT;
        location = /tasks { access_log ledger.log ledger; return 201 'ANSWER'; }
        location / { return 204; }
    }
}
""".replace("ANSWER", '{"key":"$http_x_key","task":"$request_id"}')


class Nginx(ExitStack):
    def __init__(self, program):
        super().__init__()
        self._program = program
        self._answers = {}

    def command(self, folder, port):
        (folder / "nginx.conf").write_text(CONFIGURATION.replace("PORT", str(port)))
        return [self._program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]

    def start(self, folder):
        port = self.enter_context(closing(ReservedPort())).number
        self.url = f"http://127.0.0.1:{port}"
        # As root it takes over its temporary folders, so it gets a folder to itself.
        folder.mkdir()
        process = self.enter_context(subprocess.Popen(self.command(folder, port), cwd=folder))
        self.callback(process.kill)
        until(lambda: process.poll() is not None or self._is_up())
        require(process.poll() is None, "nginx did not start")
        self._log = self.enter_context((folder / "ledger.log").open())
        return self

    def ledger(self):
        """Its answer by the caller's key. No key may have reached it twice."""
        # It has one thread, so once it has answered this, it has logged all earlier answers.
        require(self._is_up(), "nginx has stopped")
        for answer in self._log.read().splitlines():
            key = json.loads(answer)["key"]
            require(key not in self._answers, f"the tool got the key {key} twice")
            self._answers[key] = answer
        return self._answers

    def _is_up(self):
        with suppress(httpx.TransportError):
            return httpx.get(self.url, trust_env=False).status_code == 204
