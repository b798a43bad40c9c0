"""The metrics in Prometheus's text format."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gateway.telemetry import metrics
from gateway.telemetry.metrics import Histogram, Readings

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(readings: Readings) -> bytes:
    return generate_latest(_Scrape(readings))


@dataclass(frozen=True, slots=True)
class _Scrape(Collector):
    readings: Readings

    def collect(self) -> Iterator[Metric]:
        for metric in metrics.SHARED_METRICS:
            if isinstance(metric, Histogram):
                yield _histogram(metric)
                continue
            kind = GaugeMetricFamily if isinstance(metric, metrics.Flag) else CounterMetricFamily
            counter = kind(metric.name, metric.meaning, labels=list(metric.labels))
            for labels, (count,) in metric.read():
                counter.add_metric(labels, count)
            yield counter
        for gauge, values in self.readings.items():
            family = GaugeMetricFamily(gauge.name, gauge.meaning, labels=gauge.labels)
            for labels, value in values.items():
                family.add_metric(labels, value)
            yield family


def _histogram(metric: Histogram) -> Metric:
    family = HistogramMetricFamily(metric.name, metric.meaning, labels=list(metric.labels))
    bounds = [*map(floatToGoString, metric.bounds), "+Inf"]
    for labels, (*counts, total) in metric.read():
        family.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
    return family
