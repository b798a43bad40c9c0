"""The gateway as shipped beside pgbench's two-commit floor, in one run on one PostgreSQL."""

import argparse
import json
import os
import platform
import shutil
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from bench.floor import Floor
from bench.load import TOOLS, Load
from bench.nginx import Nginx
from bench.sample import WrongResult, require
from tests.support.cluster import Cluster
from tests.support.deployment import Deployment

CONNECTIONS = (1, 64)
MIN_RATIO = 1 / 3  # of the floor's rate, at the most connections
MAX_MEGABYTES = 200

FLOOR, EFFECTS, REPLAYS = "pgbench, two commits", "Gateway, effects", "Gateway, replays"

_TASK = {"customer": "cus_4821", "claim": "C-1017", "amount": 2500, "currency": "eur", "note": ""}
BODY = json.dumps(_TASK | {"note": "n" * (300 - len(json.dumps(_TASK)))})


@contextmanager
def rig(nginx, wrk):
    """The floor and the gateway's load, and the version of the PostgreSQL that they share."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        cluster = stack.enter_context(Cluster(max_connections=200))
        for setting in ("fsync", "synchronous_commit"):
            require(cluster.sql(f"show {setting}") == [("on",)], f"{setting} is not on")
        tool = stack.enter_context(Nginx(nginx, folder / "nginx")).start()
        tools = TOOLS.format(url=tool.url)
        deployment = stack.enter_context(Deployment(folder, cluster.url(), tools))
        deployment.start()
        [(version,)] = cluster.sql("show server_version")
        yield Floor(cluster, BODY), Load(wrk, deployment, tool, BODY), version
        deployment.check_logs()


def measure(floor, load, rounds, seconds):
    """Samples by work and connections. Cells take turns, so that noise falls on all of them."""
    runs = {FLOOR: floor.effects, EFFECTS: load.effects, REPLAYS: load.replays}
    for run in runs.values():
        run(max(CONNECTIONS), seconds)  # to warm up
    samples = defaultdict(list)
    for turn in range(1, rounds + 1):
        for connections in CONNECTIONS:
            for work, run in runs.items():
                samples[work, connections].append(sample := run(connections, seconds))
                progress = f"{turn}/{rounds} {work}, {connections}: {sample.per_second:,.0f}/s"
                print(progress, file=sys.stderr)
    return samples


def middle(cell, figure="per_second"):
    return median(getattr(sample, figure) for sample in cell)


def ratio(samples, work, connections):
    return middle(samples[work, connections]) / middle(samples[FLOOR, connections])


def table(samples):
    heads = ["Connections", "Per second", "Range", "Of pgbench", "p50 ms", "p99 ms", "CPU ms"]
    rows = [["Work", *heads], ["---", *["--:"] * len(heads)]]
    for (work, connections), cell in samples.items():
        rates = [sample.per_second for sample in cell]
        rows.append(
            [
                work,
                str(connections),
                f"{middle(cell):,.0f}",
                f"{min(rates):,.0f} to {max(rates):,.0f}",
                f"{ratio(samples, work, connections):.2f}",
                f"{middle(cell, 'p50_ms'):.1f}",
                f"{middle(cell, 'p99_ms'):.1f}",
                "" if work == FLOOR else f"{middle(cell, 'cpu_ms'):.2f}",
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def shortfalls(samples, megabytes):
    if (reached := ratio(samples, EFFECTS, max(CONNECTIONS))) < MIN_RATIO:
        yield f"{reached:.3f} of pgbench's rate is below the bar of {MIN_RATIO:.3f}."
    if megabytes >= MAX_MEGABYTES:
        yield f"{megabytes:.0f} MB is not under the bar of {MAX_MEGABYTES} MB."


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.throughput", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each cell (default: 5)")
    parser.add_argument("--seconds", type=int, default=5, help="of each run (default: 5)")
    options = parser.parse_args()
    if min(options.rounds, options.seconds) < 1:
        parser.error("--rounds and --seconds are at least 1")
    nginx, wrk = (
        shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("nginx", "wrk")
    )
    if not (nginx and wrk and sys.platform == "linux"):
        sys.exit("This needs Linux, nginx and wrk. On Debian: apt-get install nginx-light wrk")
    try:
        with rig(nginx, wrk) as (floor, load, postgresql):
            samples = measure(floor, load, options.rounds, options.seconds)
            megabytes = load.peak_megabytes()
    except WrongResult as wrong:
        sys.exit(f"The run does not count: {wrong}")
    print(
        f"{table(samples)}\n\n"
        f"The gateway's process peaked at {megabytes:.0f} MB. "
        f"Medians of {options.rounds} runs of {options.seconds} s,\n"
        f"on {len(os.sched_getaffinity(0))} {platform.machine()} cores "
        f"with Python {platform.python_version()} and PostgreSQL {postgresql}."
    )
    sys.exit("\n".join(shortfalls(samples, megabytes)) or None)


if __name__ == "__main__":
    main()
