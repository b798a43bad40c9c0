"""One timed run, and the check that decides whether it counts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    per_second: float
    p50_ms: float
    p99_ms: float
    cpu_ms: float | None = None  # of the contender's processes, for one call


class WrongResult(Exception):
    pass


def require(holds, otherwise):
    if not holds:
        raise WrongResult(otherwise)
