"""python -m tests.chaos: exits non-zero if any rule was broken."""

import argparse
import asyncio
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from tests.chaos.faults import KINDS
from tests.chaos.plan import Plan, Timing
from tests.chaos.plants import PLANTS
from tests.chaos.report import report
from tests.chaos.run import conduct


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--effects", type=int, default=100_000, help="successes, at least")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--rate", type=float, default=300, help="new keys a second")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, metavar="KIND")
    parser.add_argument(
        "--plant", nargs="+", choices=PLANTS, default=(), help="run a copy with these faults"
    )
    given = parser.parse_args()
    if given.rate <= 0:
        parser.error("--rate must be above 0")
    plan = Plan(
        given.seed,
        tuple(given.kinds),
        given.faults,
        given.effects,
        given.rate,
        timing=Timing(takeover=2 * Timing.lease),
        plants=tuple(given.plant),
    )
    folder, start = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()

    def say(line):
        print(f"{time.monotonic() - start:6.1f}  {line}", file=sys.stderr, flush=True)

    async def until_terminated():
        # As Ctrl-C does, this unwinds the run, which ends the processes that it started.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        return await conduct(plan, folder, say)

    say(f"seed {plan.seed}; the logs are in {folder}, which stays if the run fails")
    result = uvloop.run(until_terminated())
    print(report(result))
    if result.broken:
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
