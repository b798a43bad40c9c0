"""The benchmark's tables, and its verdict. `samples` are by (contender, work, connections)."""

import operator
from dataclasses import dataclass
from statistics import median

GATEWAY, FLOOR, DBOS = "Gateway", "pgbench", "DBOS"
EFFECTS, REPLAYS = "effects", "replays"
FEW, MANY = 1, 64
MAX_MEGABYTES = 200


@dataclass(frozen=True)
class Bar:
    """The gateway's figure over the best of `rivals`, which are named by how their names begin."""

    title: str
    rivals: tuple[str, ...]
    work: str
    connections: int
    figure: str
    must: float
    aim: float

    @property
    def higher_is_better(self):
        return self.figure == "per_second"

    def ratio(self, samples, gateway=GATEWAY):
        theirs = [
            middle(cell, self.figure)
            for (name, *key), cell in samples.items()
            if name.startswith(self.rivals) and key == [self.work, self.connections]
        ]
        if not theirs:
            return None
        best = max(theirs) if self.higher_is_better else min(theirs)
        return middle(samples[gateway, self.work, self.connections], self.figure) / best

    def is_met(self, ratio):
        return (operator.ge if self.higher_is_better else operator.le)(ratio, self.must)


BARS = (
    Bar("Effects/s at 64, of Restate's better", ("Restate",), EFFECTS, MANY, "per_second", 1.5, 3),
    Bar("The same, of DBOS's", (DBOS,), EFFECTS, MANY, "per_second", 7, 15),
    Bar("The same, of pgbench's", (FLOOR,), EFFECTS, MANY, "per_second", 0.4, 0.75),
    Bar("p50 at 1, of the faster peer's", ("Restate", DBOS), EFFECTS, FEW, "p50_ms", 0.6, 0.35),
    Bar("p99 at 64, of Restate's better", ("Restate",), EFFECTS, MANY, "p99_ms", 1, 0.4),
    Bar("Replays/s at 64, of Restate's better", ("Restate",), REPLAYS, MANY, "per_second", 0.4, 1),
)


def middle(cell, figure="per_second"):
    return median(getattr(sample, figure) for sample in cell)


def figures(samples):
    heads = [
        "Contender",
        "Work",
        "Connections",
        "Per second",
        "Range",
        "p50 ms",
        "p99 ms",
        "CPU ms",
    ]
    rows = []
    for (name, work, connections), cell in sorted(samples.items(), key=lambda item: item[0][1:]):
        rates = [sample.per_second for sample in cell]
        rows.append(
            [
                *(name, work, str(connections), f"{middle(cell):,.0f}"),
                f"{min(rates):,.0f} to {max(rates):,.0f}",
                *(f"{middle(cell, figure):.1f}" for figure in ("p50_ms", "p99_ms")),
                "" if name == FLOOR else f"{middle(cell, 'cpu_ms'):.2f}",
            ]
        )
    return table(heads, rows, words=2)


def ratios(samples):
    gateways = sorted({name for name, *_ in samples if name.startswith(GATEWAY)})
    rows = [
        [bar.title, f"{bar.must:g}", f"{bar.aim:g}"]
        + [_judged(bar, bar.ratio(samples, gateway)) for gateway in gateways]
        for bar in BARS
        if bar.ratio(samples) is not None
    ]
    return table(["Ratio", "Bar", "Aim", *gateways], rows, words=1)


def shortfalls(samples, megabytes):
    """Of the gateway with its default settings."""
    for bar in BARS:
        if (ratio := bar.ratio(samples)) is not None and not bar.is_met(ratio):
            yield f"{bar.title}: {ratio:.3f} misses the bar of {bar.must:g}."
    yield from over_memory(megabytes)


def over_memory(megabytes):
    if megabytes >= MAX_MEGABYTES:
        yield f"{megabytes:.0f} MB is not under the bar of {MAX_MEGABYTES} MB."


def table(heads, rows, words):
    """The first `words` columns are text, and the others numbers."""
    rule = ["---" if column < words else "--:" for column in range(len(heads))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, rule, *rows))


def _judged(bar, ratio):
    return f"{ratio:.2f}" if bar.is_met(ratio) else f"**{ratio:.2f}, missed**"
