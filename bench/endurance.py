"""One long run at full speed: whether memory stays flat, and what an effect costs the database."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

import httpx
import psutil

from bench.report import MANY, MAX_MEGABYTES
from bench.sample import require

_MAX_GROWTH = 1.05
_LAG = "effect_gateway_sequencer_lag_seconds "
_WAL_BYTES = "select (pg_current_wal_lsn() - '0/0')::float8"
_STORED = """
select (select count(*) from effect_gateway.effects), sum(pg_total_relation_size(oid))::float8
from pg_class where relnamespace = 'effect_gateway'::regnamespace and relkind = 'r'
"""


@dataclass(frozen=True)
class Endurance:
    """The last three are for one effect."""

    per_second: float
    megabytes: list[float]  # the peak of each fifth of the run
    lags: list[float]
    stored_bytes: float
    wal_bytes: float
    database_ms: float

    def shortfalls(self):
        if (most := max(self.megabytes)) >= MAX_MEGABYTES:
            yield f"{most:.0f} MB is not under {MAX_MEGABYTES} MB."
        if (last := self.megabytes[-1]) > (first := self.megabytes[0]) * _MAX_GROWTH:
            yield f"Memory grew from {first:.0f} MB to {last:.0f} MB."

    def __str__(self):
        peaks = ", ".join(f"{peak:.0f}" for peak in self.megabytes)
        return (
            f"At {self.per_second:,.0f} effects/s, each fifth of the run peaked at {peaks} MB. "
            f"The sequencer was {median(self.lags):.2f} s behind in the median, and "
            f"{max(self.lags):.2f} s at most. With its receipts and indexes, an effect took "
            f"{self.stored_bytes:,.0f} bytes, {self.wal_bytes:,.0f} bytes of WAL and "
            f"{self.database_ms:.2f} ms of PostgreSQL's CPU time."
        )


def endure(load, cluster, seconds):
    """`load` is on a new database, and nothing else uses `cluster` meanwhile."""
    gateway, sizes, lags = load.contender, [], []
    gateway.start()
    process = psutil.Process(gateway.processes[0].pid)
    [(wal_before,)], cpu_before = cluster.sql(_WAL_BYTES), cluster.cpu_seconds()
    with ThreadPoolExecutor() as threads:
        running, ends = threads.submit(load.effects, MANY, seconds), time.monotonic() + seconds
        while time.monotonic() < ends and not running.done():
            time.sleep(min(seconds / 10, 1))
            text = httpx.get(f"{gateway.address}/metrics", trust_env=False).text
            lags += [float(line[len(_LAG) :]) for line in text.split("\n") if line.startswith(_LAG)]
            sizes.append(process.memory_info().rss / 1e6)
    sample, cpu_seconds = running.result(), cluster.cpu_seconds() - cpu_before
    gateway.stop()
    require(lags, "the gateway never gave its sequencer's lag")
    [(wal_after,)], [(count, size)] = cluster.sql(_WAL_BYTES), gateway.deployment.sql(_STORED)
    fifths = (sizes[len(sizes) * n // 5 : len(sizes) * (n + 1) // 5] for n in range(5))
    return Endurance(
        sample.per_second,
        [max(fifth) for fifth in fifths if fifth],
        lags,
        size / count,
        (wal_after - wal_before) / count,
        cpu_seconds / count * 1000,
    )
