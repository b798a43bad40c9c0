"""The floor: PostgreSQL alone, committing a claim and then its answer for each effect."""

import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from bench.sample import Sample, require

TABLE = """
create table floor (
    key uuid primary key, state text not null, request bytea not null, answer bytea
)
"""
SCRIPT = r"""
insert into floor values (gen_random_uuid(), 'running', :body) returning key \gset
update floor set state = 'succeeded', answer = :answer where key = :key;
"""
ANSWER = "a" * 64  # about as long as the tool's


class Floor:
    def __init__(self, cluster, body):
        self._cluster, self._body, self._effects = cluster, body, 0
        cluster.sql(TABLE)

    def effects(self, connections, seconds):
        with tempfile.TemporaryDirectory() as folder:
            command = [
                self._cluster.programs / "pgbench",
                *("--no-vacuum", "--protocol=prepared", "--file=-", "--log"),
                *(f"--client={connections}", f"--time={seconds}"),
                *(f"--define=body={self._body}", f"--define=answer={ANSWER}"),
                self._cluster.url(),
            ]
            done = subprocess.run(command, input=SCRIPT, cwd=folder, capture_output=True, text=True)
            require(done.returncode == 0, f"pgbench failed: {done.stderr}")
            [log] = Path(folder).iterdir()
            latencies_ms = [int(line.split()[2]) / 1000 for line in log.read_text().splitlines()]
        # Its time includes connecting, though its rate does not.
        require(len(latencies_ms) > 1, "pgbench had hardly connected; give it more --seconds")
        self._effects += len(latencies_ms)
        [(rows,)] = self._cluster.sql("select count(*) from floor where state = 'succeeded'")
        require(rows == self._effects, f"pgbench reported {self._effects} effects and made {rows}")
        percentiles = statistics.quantiles(latencies_ms, n=100, method="inclusive")
        per_second = float(re.search(r"^tps = ([\d.]+)", done.stdout, re.MULTILINE)[1])
        return Sample(per_second, percentiles[49], percentiles[98])
