"""python -m examples.recovery_test [--trials N] [--output FILE]

Exits with 0 where every trial went as expected, 1 where one did not, and 2 on a set-up error.
"""

import argparse
import json
import os
import platform
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path

from effect_client.receiver.testing import RigError
from examples.recovery_test.cells import CELLS
from examples.recovery_test.trial import Observed, Site, Trial

_PACKAGES = ("effect-gateway", "langgraph", "langgraph-checkpoint-sqlite")


def run(trials: int) -> list[list[Observed]]:
    """For each cell, what its trials showed."""
    with tempfile.TemporaryDirectory(prefix="recovery-") as folder, ExitStack() as stack:

        @cache
        def site(retention_days: float) -> Site:
            made = stack.enter_context(Site())
            made.set_up(Path(tempfile.mkdtemp(dir=folder)), retention_days)
            return made

        results = []
        for cell in CELLS:
            print(f"{cell.scenario}, {cell.variant}", file=sys.stderr)
            fresh = (Trial(site(cell.retention_days), **cell.job) for _ in range(trials))
            results.append([trial.observed(cell.play(trial)) for trial in fresh])
        return results


def table(results: list[list[Observed]]) -> str:
    lines = [
        "| Scenario | Variant | Effects | Preparations | The resumed run | As expected |",
        "|---|---|---|---|---|---|",
    ]
    for cell, seen in zip(CELLS, results, strict=True):
        columns = [
            _tally([getattr(each, name) for each in seen])
            for name in ("effects", "preparations", "outcome")
        ]
        score = f"{seen.count(cell.expected)} of {len(seen)}"
        lines.append(f"| {' | '.join([cell.scenario, cell.variant, *columns, score])} |")
    return "\n".join(lines)


def _tally(values: list[object]) -> str:
    counts = Counter(values)
    if len(counts) == 1:
        return str(values[0])
    return "; ".join(f"{value} ({count} trials)" for value, count in counts.items())


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--trials", type=int, default=10, help="for each cell")
    parser.add_argument("--output", type=Path, default=Path("build/recovery-test.json"))
    options = parser.parse_args()
    if options.trials < 1:
        parser.error("--trials is at least 1")
    os.environ |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    try:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.unlink(missing_ok=True)
        results = run(options.trials)
    except (RigError, OSError) as error:
        print(f"The run was aborted, and shows nothing. {error}", file=sys.stderr)
        return 2
    cells = [
        {
            "scenario": cell.scenario,
            "variant": cell.variant,
            "expected": asdict(cell.expected),
            "trials": list(map(asdict, seen)),
            "passed": seen.count(cell.expected) == len(seen),
        }
        for cell, seen in zip(CELLS, results, strict=True)
    ]
    software = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    document = {"version": 1, "software": software, "cells": cells}
    options.output.write_text(json.dumps(document, indent=2) + "\n")
    print(table(results))
    print(f"Each trial is in {options.output}.", file=sys.stderr)
    return 0 if all(cell["passed"] for cell in cells) else 1


if __name__ == "__main__":
    sys.exit(main())
