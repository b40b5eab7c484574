"""An endpoint's Prometheus metrics."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from treadle.serving._queue import OUTCOMES
from treadle.serving._service import Service

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_STATS = (
    (CounterMetricFamily, "batches", "Calls of the model."),
    (CounterMetricFamily, "rows", "Rows given to the model, without padding."),
    (CounterMetricFamily, "retries", "Calls of the model made to find the request at fault."),
    (GaugeMetricFamily, "waiting", "Requests in the queue."),
    (GaugeMetricFamily, "running", "Requests that have left the queue and not yet ended."),
)


class Metrics(Collector):
    def __init__(self, name: str, serving: Service[Any]) -> None:
        self._name, self._serving = name, serving
        self._statuses: Counter[int] = Counter()
        self._buckets, self._seconds = [0] * (len(_SECONDS) + 1), 0.0
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def record(self, status: int, seconds: float) -> None:
        """Only the event loop calls this, so it needs none of the client library's locks."""
        self._statuses[status] += 1
        self._buckets[bisect_left(_SECONDS, seconds)] += 1
        self._seconds += seconds

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._serving.stats()
        responses = CounterMetricFamily(
            "treadle_responses", "Responses, by HTTP status.", labels=["model", "status"]
        )
        for status, count in sorted(self._statuses.items()):
            responses.add_metric([self._name, str(status)], count)
        yield responses
        durations = HistogramMetricFamily(
            "treadle_request_seconds", "From a request to its response.", labels=["model"]
        )
        buckets = zip([*map(str, _SECONDS), "+Inf"], accumulate(self._buckets))
        durations.add_metric([self._name], list(buckets), self._seconds)
        yield durations
        requests = CounterMetricFamily(
            "treadle_requests", "Requests to the queue, by outcome.", labels=["model", "outcome"]
        )
        for outcome in OUTCOMES:
            requests.add_metric([self._name, outcome], stats[outcome])
        yield requests
        for family, stat, meaning in _STATS:
            metric = family(f"treadle_{stat}", meaning, labels=["model"])
            metric.add_metric([self._name], stats[stat])
            yield metric
