"""wrk's load on one contender, with each answer checked against the tool's ledger."""

import itertools
import json
import subprocess
from collections import Counter
from pathlib import Path

from bench.sample import Sample, require

SCRIPT = Path(__file__).with_name("calls.lua")
_runs = itertools.count()


class Load:
    """`tool` is this contender's alone. In `body`, $KEY stands for each call's key."""

    tokens = ()  # of callers that take turns, in place of the contender's own
    unwrap = str  # gives the tool's answer from the contender's

    def __init__(self, wrk, folder, contender, tool, body):
        self.contender = contender
        self._wrk, self._folder, self.tool, self.body = wrk, folder, tool, body

    def effects(self, connections, seconds):
        before, prefix = len(self.tool.ledger()), f"run-{next(_runs)}-"
        sample, answers = self._run(connections, seconds, "fresh", prefix)
        ledger = self.tool.ledger()
        keys = check_answers(answers, ledger, self.contender.expected(replayed=False), self.unwrap)
        require(len(set(keys)) == len(keys), "two calls got the same answer")
        require(all(key.startswith(prefix) for key in keys), "a call got an earlier run's answer")
        # When time is up, wrk hangs up on at most one call for each connection.
        unanswered = len(ledger) - before - len(keys)
        require(unanswered <= connections, f"the tool got {unanswered} calls too many")
        self.contender.check(len(ledger))
        return sample

    def replays(self, connections, seconds):
        """Go round the keys of all earlier effects."""
        before, spent = len(self.tool.ledger()), self._folder / "spent-keys"
        spent.write_text("\n".join(self.tool.ledger()))
        sample, answers = self._run(connections, seconds, "replay", spent)
        keys = check_answers(answers, self.tool.ledger(), self.contender.expected(replayed=True))
        # wrk cannot pair an answer with its request, but it sent each key as often as any other.
        check_spread(keys, before, connections)
        require(len(self.tool.ledger()) == before, "a replay reached the tool")
        return sample

    def _run(self, connections, seconds, *keys):
        answers, contender = self._folder / "answers", self.contender
        headers = {"Content-Type": "application/json", **contender.headers}
        command = [
            *(self._wrk, "--threads=1", f"--connections={connections}", f"--duration={seconds}s"),
            *("--timeout=30s", f"--script={SCRIPT}"),
            *(f"--header={name}: {value}" for name, value in headers.items()),
            *(contender.url, "--", self._folder / "body", self._folder / "tokens", answers, *keys),
        ]
        (self._folder / "body").write_text(self.body)
        (self._folder / "tokens").write_text("\n".join(self.tokens))
        cpu_seconds = -contender.cpu_seconds()
        report = json.loads(subprocess.check_output(command).splitlines()[-1])
        contender.come_to_rest()
        cpu_seconds += contender.cpu_seconds()
        lines = answers.read_text().splitlines()
        require(report["errors"] == 0, f"wrk met {report['errors']} socket errors")
        require(len(lines) == report["calls"] > 0, f"wrk kept {len(lines)} answers: {report}")
        per_second, cpu_ms = len(lines) / report["us"] * 1e6, cpu_seconds / len(lines) * 1000
        return Sample(per_second, report["p50_us"] / 1000, report["p99_us"] / 1000, cpu_ms), lines


def check_answers(answers, ledger, expected, unwrap=str):
    """Each must be, byte for byte, what the tool answered under its key. Returns the keys."""
    keys = []
    for answer in answers:
        require(answer.startswith(expected), f"a call was answered with {answer}")
        body = unwrap(answer.removeprefix(expected))
        keys.append(json.loads(body)["key"])
        require(ledger.get(keys[-1]) == body, f"the tool never answered {body}")
    return keys


def check_spread(keys, spent, connections):
    """`keys` answered calls that went round `spent` keys, of which wrk hung up on a few."""
    rounds = (len(keys) + connections + 1) // spent + 1
    [(key, count)] = Counter(keys).most_common(1)
    require(count <= rounds, f"the answer to {key} was given {count} times in {rounds} rounds")
