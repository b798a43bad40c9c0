"""A large recall, begun while its agent calls and interrupted twice. RECALL_EFFECTS is its size."""

import itertools
import json
import os
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from tests.engine.undo.conftest import verified
from tests.support.deployment import Deployment, launcher
from tests.support.launcher import Launcher
from tests.support.tool import Gate, Say
from tests.support.waiting import until

SIZE = int(os.environ.get("RECALL_EFFECTS", "200"))
PATIENCE_SECONDS = 60 + SIZE / 10
THREADS = 4

TOOLS = """
[tools.crm]
url = "{url}"
timeout_seconds = 60
recovery = "resend"
dedup_window_seconds = 3600
backoff_seconds = 0.05
[tools.crm.operations.task]
match = "POST /tasks"
undo = {{ request = "DELETE /tasks/{{answer.id}}" }}
"""


class Crm:
    """It acts once for each key, so a second undo under another key would show."""

    def __init__(self):
        self.made, self.deleted, self.repeats = {}, [], 0
        self._answers, self._lock = {}, threading.Lock()
        self._gate, self._held_from = None, None

    def hold_from(self, deletions):
        """That deletion and the later ones happen, but get no answer until the gate opens."""
        self._gate, self._held_from = Gate(), deletions
        return self._gate

    def __call__(self, seen):
        key = seen.headers["idempotency-key"]
        with self._lock:
            if key in self._answers:
                self.repeats += 1
            elif seen.method == "DELETE":
                self.deleted.append(seen.target.rpartition("/")[2])
                self._answers[key] = Say(200)
            else:
                self.made[task := f"t{len(self.made)}"] = json.loads(seen.body)["by"]
                self._answers[key] = Say(201, {"id": task})
        if seen.method == "DELETE" and len(self.deleted) >= self._held_from:
            self._gate(seen)
        return self._answers[key]

    def tasks_of(self, agent):
        with self._lock:
            return [task for task, by in self.made.items() if by == agent.name]


class Recall:
    """The runs of the command, with the most memory that it and the gateway have had."""

    def __init__(self, site, agent):
        self.mebibytes = Counter()
        self._site, self._numbers = site, itertools.count()
        self._arguments = ("recall", "--caller", agent.name, "--since", "1h", "--yes")

    def begin(self):
        site, self._output = self._site, self._site.folder / f"recall-{next(self._numbers)}.log"
        streams = self._output, self._output
        self.process = launcher.spawn(self._arguments, site.folder, site.environment, *streams)
        site.callback(self.process.kill)

    @property
    def said(self):
        return self._output.read_text()

    def wait_for(self, condition):
        def measured():
            for name, each in (("command", self), ("gateway", self._site.replicas[0])):
                with suppress(psutil.NoSuchProcess):
                    size = psutil.Process(each.process.pid).memory_info().rss / 2**20
                    self.mebibytes[name] = max(self.mebibytes[name], round(size))
            has_ended, is_met = self.process.poll() is not None, condition()
            assert is_met or not has_ended, self.said
            return is_met

        until(measured, PATIENCE_SECONDS)

    def status(self):
        self.wait_for(lambda: self.process.poll() is not None)
        assert "Traceback" not in self.said, self.said
        return self.process.returncode


def call_until_revoked(agent, keys, spans):
    for key in keys:
        began = time.monotonic()
        answer = agent.call("crm/tasks", str(key), {"by": agent.name})
        if answer.status_code in (401, 403):
            return
        spans[answer.json()["id"]] = began, time.monotonic()


def out_of_order(deleted, spans):
    """The tasks that were deleted after an older one. Calls that overlapped have no order."""
    oldest_end = float("inf")
    for task in deleted:
        began, ended = spans[task]
        if began > oldest_end:
            yield task
        oldest_end = min(oldest_end, ended)


def test_each_effect_is_undone_once_and_newest_first(
    tmp_path, migrated_database, tool, ledger, monkeypatch
):
    if "RECALL_EFFECTS" in os.environ:
        monkeypatch.setattr(Launcher, "forking", False)  # a fork has more in memory
    ledger.answers(crm := Crm())
    tools, spans = TOOLS.format(url=tool.url), {}
    with (
        ThreadPoolExecutor(THREADS) as threads,
        Deployment(tmp_path, migrated_database(), tools, lease_seconds=2) as site,
    ):
        (gateway,) = site.start()
        agent, other, keys = site.caller(ledger), site.caller(ledger), itertools.count()
        calling = [threads.submit(call_until_revoked, agent, keys, spans) for _ in range(THREADS)]
        for tenth in range(10):
            until(lambda tenth=tenth: len(spans) > SIZE * tenth / 10, PATIENCE_SECONDS)
            other.call("crm/tasks", str(tenth), {"by": other.name})
        until(lambda: len(spans) >= SIZE, PATIENCE_SECONDS)

        recall, began = Recall(site, agent), time.monotonic()
        site.callback((gate := crm.hold_from(SIZE // 3)).open)
        recall.begin()
        progress = re.compile(r"[1-9][\d,]* of [\d,]+ undone, [\d,]+ to undo")
        recall.wait_for(lambda: len(crm.deleted) >= SIZE // 3 and progress.search(recall.said))
        for each in calling:
            each.result()
        # Its hour is the one that its plan showed, however long the operator took to agree.
        assert site.sql("select since + '1h' < started_at from effect_gateway.recalls") == [(True,)]
        recall.process.send_signal(signal.SIGINT)
        assert (recall.status(), "The same command resumes it" in recall.said) == (130, True)
        assert not site.operator.post("/v1/recalls/plan", caller=agent.name, since="1h")["active"]
        gate.open()

        site.callback((gate := crm.hold_from(held := len(crm.deleted) + SIZE // 3)).open)
        recall.begin()
        recall.wait_for(lambda: len(crm.deleted) >= held)
        gateway.kill()
        gate.open()
        assert (recall.status(), "No gateway is running" in recall.said) == (1, True)

        gateway.start()
        recall.begin()
        assert recall.status() == 0, recall.said
        seconds, made = time.monotonic() - began, crm.tasks_of(agent)
        assert f"{len(made):,} of {len(made):,} undone." in recall.said
        assert Counter(crm.deleted) == Counter(made)
        assert list(out_of_order(crm.deleted, spans)) == []
        assert (len(made) > SIZE, len(crm.tasks_of(other)), crm.repeats > 0) == (True, 10, True)
        assert f"left nothing out of its list of {len(made):,} effects" in verified(site)
        site.check_logs()
    print(f"\n{len(made):,} effects undone in {seconds:.0f} s; most MiB: {dict(recall.mebibytes)}")
