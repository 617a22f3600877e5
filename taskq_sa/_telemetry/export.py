"""Providers of our own, for Prometheus and OTLP. They stand beside the application's, and are never made global."""

import os
import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from itertools import accumulate
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from taskq_sa._telemetry.catalogue import JOB_DURATION, Metric
from taskq_sa._telemetry.metrics import is_real, write_in_bulk
from taskq_sa.errors import ConfigurationError


class Exports:
    """With `otlp`, it follows the `OTEL_*` variables for each signal that the application has no provider for."""

    def __init__(self, service: str, *, prometheus: bool, otlp: bool) -> None:
        resource = Resource.create()
        if str(resource.attributes.get("service.name")).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": service}))
        self._registry = CollectorRegistry()
        readers: list[MetricReader] = []
        if prometheus:
            readers.append(PrometheusMetricReader(scope_info_enabled=False, registry=self._registry))
        if otlp and not is_real(metrics.get_meter_provider()) and (exporter := _otlp_exporter("metrics")):
            readers.append(PeriodicExportingMetricReader(exporter))
        self.meter_provider: MeterProvider | None = None
        self.tracer_provider: TracerProvider | None = None
        if readers:
            self.meter_provider = MeterProvider(readers, resource, AlwaysOffExemplarFilter(), shutdown_on_exit=False)
            if prometheus and len(readers) == 1:
                self._registry.register(durations := _Histogram(JOB_DURATION))
                write_in_bulk(self.meter_provider, JOB_DURATION, durations.add)
        if otlp and not is_real(trace.get_tracer_provider()) and (exporter := _otlp_exporter("traces")):
            self.tracer_provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self.tracer_provider.add_span_processor(BatchSpanProcessor(exporter))

    def scrape(self) -> bytes:
        return generate_latest(self._registry)

    def close(self) -> None:
        """Sends what is left."""
        if self.meter_provider:
            self.meter_provider.shutdown()
        if self.tracer_provider:
            self.tracer_provider.shutdown()


class _Histogram(Collector):
    """The SDK takes a histogram's values one by one, each for a third of what a brief job costs in all."""

    def __init__(self, metric: Metric) -> None:
        self._metric, self._lock = metric, threading.Lock()
        self._series: dict[tuple[str, ...], list[float]] = {}  # The count in each bucket, and then the sum.

    def add(self, values: Iterable[float], attributes: Mapping[str, str]) -> None:
        bounds = self._metric.buckets
        with self._lock:
            counts = self._series.setdefault(tuple(attributes.values()), [0] * (len(bounds) + 2))
            for value in values:
                counts[bisect_left(bounds, value)] += 1
                counts[-1] += value

    def collect(self) -> Iterator[HistogramMetricFamily]:
        metric, bounds = self._metric, [*map(str, self._metric.buckets), "+Inf"]
        family = HistogramMetricFamily(metric.name, metric.description, labels=["schema", *metric.labels])
        with self._lock:
            for labels, (*counts, total) in self._series.items():
                family.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
        yield family


def _otlp_exporter(signal: str) -> Any:
    def setting(name: str) -> str:
        variables = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
        return next(filter(None, (os.environ.get(variable, "").strip() for variable in variables)), "")

    chosen = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").lower().replace(",", " ").split()
    if not ("otlp" in chosen if chosen else setting("ENDPOINT")):
        return None
    is_grpc = setting("PROTOCOL").lower() == "grpc"
    name = "otlp_proto_grpc" if is_grpc else "otlp_proto_http"
    for entry in metadata.entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return entry.load()()
    needed = "the package opentelemetry-exporter-otlp-proto-grpc" if is_grpc else "the `otlp` extra of taskq-sa"
    raise ConfigurationError(f"the OTEL_* variables ask for {signal} by OTLP, which needs {needed}")
