"""Providers of our own, for Prometheus and OTLP. They stand beside the application's, and are never made global."""

import os
from importlib import metadata
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from prometheus_client import CollectorRegistry, generate_latest

from taskq_sa._telemetry.metrics import is_real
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
