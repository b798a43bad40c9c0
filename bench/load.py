"""wrk's load on the gateway, with each answer checked against the tool's ledger."""

import itertools
import json
import re
import subprocess
from pathlib import Path

import psutil

from bench.sample import Sample, require
from tests.support.waiting import until

SCRIPT = Path(__file__).with_name("calls.lua")
TOOLS = """
[tools.crm]
url = "{url}"

[tools.crm.operations.create_task]
match = "POST /tasks"
"""
# Nothing is running, and every receipt is under a signed checkpoint.
AT_REST = """
select not exists (select from effect_gateway.effects where state = 'running')
   and (select count(*) from effect_gateway.receipts) = (select signed_size from effect_gateway.log)
"""


class Load:
    def __init__(self, wrk, deployment, tool, body):
        self._wrk, self._deployment, self._tool, self._body = wrk, deployment, tool, body
        [self._replica] = deployment.replicas
        self._process = psutil.Process(self._replica.process.pid)
        self._token = deployment.caller(action="crm.create_task", max={"body.amount": 5000}).token
        self._runs = itertools.count()

    def effects(self, connections, seconds):
        before, prefix = len(self._tool.ledger()), f"run-{next(self._runs)}-"
        sample, answers = self._run(connections, seconds, "fresh", prefix)
        ledger = self._tool.ledger()
        keys = check_answers(answers, ledger, replayed=False)
        require(len(set(keys)) == len(keys), "two calls got the same answer")
        require(all(key.startswith(prefix) for key in keys), "a call got an earlier run's answer")
        # When time is up, wrk hangs up on at most one call for each connection.
        unanswered = len(ledger) - before - len(keys)
        require(unanswered <= connections, f"the tool got {unanswered} calls too many")
        [(succeeded, stored)] = self._deployment.sql(
            "select count(*) filter (where state = 'succeeded'), count(*) "
            "from effect_gateway.effects"
        )
        require(
            succeeded == stored == len(ledger),
            f"the tool counts {len(ledger)} effects, the gateway {succeeded} of {stored}",
        )
        return sample

    def replays(self, connections, seconds):
        """Go round the keys of all earlier effects."""
        before, spent = len(self._tool.ledger()), self._deployment.folder / "spent-keys"
        spent.write_text("\n".join(self._tool.ledger()))
        sample, answers = self._run(connections, seconds, "replay", spent)
        check_answers(answers, self._tool.ledger(), replayed=True)
        require(len(self._tool.ledger()) == before, "a replay reached the tool")
        return sample

    def peak_megabytes(self):
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 / 1e6

    def _run(self, connections, seconds, *keys):
        answers = self._deployment.folder / "answers"
        command = [
            *(self._wrk, "--threads=1", f"--connections={connections}", f"--duration={seconds}s"),
            *("--timeout=30s", f"--script={SCRIPT}", "--header=Content-Type: application/json"),
            f"--header=Authorization: Bearer {self._token}",
            *(f"{self._replica.url}/tools/crm/tasks", "--", self._body, answers, *keys),
        ]
        cpu_seconds = -sum(self._process.cpu_times()[:2])
        report = json.loads(subprocess.check_output(command).splitlines()[-1])
        until(lambda: self._deployment.sql(AT_REST)[0][0])
        cpu_seconds += sum(self._process.cpu_times()[:2])
        lines = answers.read_text().splitlines()
        require(report["errors"] == 0, f"wrk met {report['errors']} socket errors")
        require(len(lines) == report["calls"] > 0, f"wrk kept {len(lines)} answers: {report}")
        per_second, cpu_ms = len(lines) / report["us"] * 1e6, cpu_seconds / len(lines) * 1000
        return Sample(per_second, report["p50_us"] / 1000, report["p99_us"] / 1000, cpu_ms), lines


def check_answers(answers, ledger, replayed):
    """Each must be, byte for byte, what the tool answered under its key. Returns the keys."""
    expected, keys = f"201 succeeded {str(replayed).lower()} ", []
    for answer in answers:
        require(answer.startswith(expected), f"a call was answered with {answer}")
        body = answer.removeprefix(expected)
        keys.append(json.loads(body)["key"])
        require(ledger.get(keys[-1]) == body, f"the tool never answered {body}")
    return keys
