"""What Prometheus scrapes. Labels are the models' own names, and nothing from a request."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from onnx2cudnn._http.model import ServedModel

_SECONDS = [0.00025 * 2**doublings for doublings in range(17)]


class Metrics(Collector):
    def __init__(self, models: Collection[ServedModel]) -> None:
        self._models, self._registry = models, CollectorRegistry()
        self._requests = Counter(
            "onnx2cudnn_requests",
            "Inference requests.",
            ["model", "status"],
            registry=self._registry,
        )
        self._seconds = Histogram(
            "onnx2cudnn_request_seconds",
            "From a request's headers to its reply.",
            ["model"],
            registry=self._registry,
            buckets=_SECONDS,
        )
        self._registry.register(self)

    def count(self, model: ServedModel, status: int, seconds: float) -> None:
        self._requests.labels(model.name, int(status)).inc()
        self._seconds.labels(model.name).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        labels = ["model"]
        ready = GaugeMetricFamily("onnx2cudnn_ready", "Whether it takes requests.", labels=labels)
        queued = GaugeMetricFamily("onnx2cudnn_queued", "Requests that wait or run.", labels=labels)
        batches = CounterMetricFamily("onnx2cudnn_batches", "Batches that have run.", labels=labels)
        rows = CounterMetricFamily("onnx2cudnn_rows", "The rows of those batches.", labels=labels)
        for model in self._models:
            ready.add_metric([model.name], model.is_ready and model.is_live)
            queued.add_metric([model.name], model.queued)
            if model.batcher:
                stats = model.batcher.stats()
                batches.add_metric([model.name], stats["batches"])
                rows.add_metric([model.name], stats["rows"])
        yield from (ready, queued, batches, rows)

    def text(self) -> bytes:
        return generate_latest(self._registry)
