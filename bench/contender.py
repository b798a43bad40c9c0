"""What the benchmark needs of whatever stands between a caller and the tool."""

import re
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import psutil

from bench.sample import require
from tests.support.ports import ReservedPort
from tests.support.waiting import until

# Of one core. The peers have background work, and never come to none.
_RESTING_SHARE, _LOOK_SECONDS = 0.25, 0.5


class Contender(ExitStack):
    """It keeps its data from one `start` to the next. Calls go to `url`, with `headers`."""

    name: str
    promise: str
    url: str
    headers = {}

    def __init__(self):
        super().__init__()
        self.processes = []
        self.callback(self.kill)

    def start(self):
        raise NotImplementedError

    def expected(self, replayed):
        """The start of a right answer, as calls.lua writes it down."""
        return "200 - false "

    def come_to_rest(self):
        """Finish the calls that wrk hung up on."""
        spent = -1
        while (now := self.cpu_seconds()) - spent > _RESTING_SHARE * _LOOK_SECONDS:
            spent = now
            time.sleep(_LOOK_SECONDS)

    def check(self, count):
        """Hold its own records to the tool's count of its effects."""

    def stop(self):
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
        self.kill()

    def kill(self):
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        while self.processes:
            self.processes.pop().wait()

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._family())

    def peak_megabytes(self):
        """Of its largest process."""
        texts = (Path(f"/proc/{process.pid}/status").read_text() for process in self._family())
        return max(int(re.search(r"VmHWM:\s*(\d+) kB", text)[1]) for text in texts) * 1024 / 1e6

    def total_megabytes(self):
        """Of all its processes now, with a page that they share counted once."""
        mapped = defaultdict(list)
        for process in self._family():
            for mapping in process.memory_maps():
                mapped[mapping.path].append(mapping)
        # The proportional size alone would leave out part of a library that others use too.
        sizes = (max(sum(m.pss for m in each), *(m.rss for m in each)) for each in mapped.values())
        return sum(sizes) / 1e6

    def reserve_port(self):
        return self.enter_context(closing(ReservedPort())).number

    def spawn(self, command, log, ready_at, **options):
        with log.open("a") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, **options)
        self.processes.append(process)
        until(lambda: process.poll() is not None or _answers(ready_at), 120)
        require(process.poll() is None, f"{self.name} did not start:\n{log.read_text()[-2000:]}")

    def _family(self):
        living = [psutil.Process(each.pid) for each in self.processes if each.poll() is None]
        return [*living, *(child for each in living for child in each.children(recursive=True))]


def _answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
