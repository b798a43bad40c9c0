"""An example CRM. It has never heard of idempotency keys: every POST makes a task."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any, Self
from urllib.parse import parse_qs, urlsplit


class Crm(ThreadingHTTPServer):
    """POST /tasks adds to its ledger, GET /tasks?claim= searches it, and DELETE /tasks/N removes.

    POST /refunds pays, and GET /refunds lists what it paid. POST /emails sends an e-mail.
    """

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.ledger: list[dict[str, Any]] = []
        self.numbers = count(1)
        self.deletions: list[int] = []  # each that was asked for, in order
        self.emails: list[dict[str, Any]] = []
        self.refunds: list[dict[str, Any]] = []
        self.overloaded = False  # then a refund is paid, and answered with an error
        self.writing = threading.Lock()
        # While this is clear, tasks are made but not answered for, as by a slow server.
        self.answering = threading.Event()
        self.answering.set()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.answering.set()
        self.shutdown()
        self.server_close()

    def tasks(self, claim: str) -> list[dict[str, Any]]:
        return [task for task in self.ledger if task["claim"] == claim]


class _Handler(BaseHTTPRequestHandler):
    server: Crm

    def do_POST(self) -> None:
        task = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/refunds":
            self._refund(task)
            return
        if self.path == "/emails":
            self.server.emails.append(task)
            self._answer(201, {"sent": True})
            return
        with self.server.writing:
            task = {"task": next(self.server.numbers), **task}
            self.server.ledger.append(task)
        self.server.answering.wait()
        self._answer(201, task)

    def do_DELETE(self) -> None:
        number = int(self.path.removeprefix("/tasks/"))
        with self.server.writing:
            self.server.deletions.append(number)
            found = [task for task in self.server.ledger if task["task"] == number]
            for task in found:
                self.server.ledger.remove(task)
        self._answer(200 if found else 404, {"deleted": bool(found)})

    def do_GET(self) -> None:
        if self.path == "/refunds":
            self._answer(200, {"refunds": self.server.refunds})
            return
        [claim] = parse_qs(urlsplit(self.path).query).get("claim", [""])
        self._answer(200, {"tasks": self.server.tasks(claim)})

    def _refund(self, asked: dict[str, Any]) -> None:
        with self.server.writing:
            paid = {"refund": len(self.server.refunds) + 1, "claim": asked["claim"]}
            self.server.refunds.append(paid | {"amount": asked["amount"]})
        if self.server.overloaded:
            self._answer(504, {"error": "The bank did not confirm the transfer in time."})
        else:
            self._answer(201, paid)

    def _answer(self, status: int, document: dict[str, Any]) -> None:
        body = json.dumps(document).encode()
        with suppress(ConnectionError):  # the gateway may have been killed meanwhile
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
