"""Recording metrics into the application's providers. Nothing here sets a global one."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry import metrics
from opentelemetry.metrics import MeterProvider, Observation

from taskq_sa._telemetry.catalogue import ALL, LABEL_LIMITS, OTHER, Metric

Labels = tuple[str, ...]
Series = Mapping[Labels, float]
Reader = Callable[[], Series | float | None]  # A lone number is a series without labels, and None is no series.
WriteMany = Callable[[Iterable[float], Mapping[str, str]], None]

SCOPE = "taskq_sa"


class _Instruments:
    """One meter's. It takes each gauge's callback only once, so that callback asks every worker in the process."""

    def __init__(self, meter: metrics.Meter) -> None:
        self.owners: set[Metrics] = set()
        self.write: dict[str, Callable[[float, Mapping[str, str]], None]] = {}
        self.write_many: dict[str, WriteMany] = {}  # Where there is a cheaper way than one by one.
        for metric in ALL.values():
            name, unit = metric.instrument
            if metric.kind == "counter":
                self.write[metric.name] = meter.create_counter(name, unit, metric.description).add
            elif metric.kind == "histogram":
                buckets: dict[str, Any] = {"explicit_bucket_boundaries_advisory": metric.buckets}
                self.write[metric.name] = meter.create_histogram(name, unit, metric.description, **buckets).record
            else:
                meter.create_observable_gauge(name, [partial(self._observe, metric)], unit, metric.description)

    def _observe(self, metric: Metric, _: object) -> list[Observation]:
        merged: dict[tuple[tuple[str, str], ...], float] = {}
        for owner in self.owners.copy():
            for attributes, value in owner.read(metric):
                if (key := tuple(attributes.items())) in merged:
                    value = merged[key] + value if metric.adds_up else max(merged[key], value)
                merged[key] = value
        return [Observation(value, dict(key)) for key, value in merged.items()]


_lock = threading.Lock()
_by_provider: WeakKeyDictionary[Any, _Instruments] = WeakKeyDictionary()


def _instruments(provider: MeterProvider | None) -> _Instruments:
    # The global provider may be set later, and then inherits what was made for its stand-in.
    is_global = provider is None or provider is metrics.get_meter_provider()
    with _lock:
        key = metrics if is_global else provider
        if key not in _by_provider:
            _by_provider[key] = _Instruments(metrics.get_meter(SCOPE, meter_provider=provider))
        return _by_provider[key]


def write_in_bulk(provider: MeterProvider, metric: Metric, write: WriteMany) -> None:
    _instruments(provider).write_many[metric.name] = write


def is_real(provider: object) -> bool:
    """The API's own providers, the stand-ins for a global one among them, record nothing."""
    return not type(provider).__module__.startswith(("opentelemetry.metrics", "opentelemetry.trace"))


class Metrics:
    """One worker's or exporter's. Among the providers, None stands for the global one."""

    def __init__(self, schema: str, providers: Iterable[MeterProvider | None] = (None,)) -> None:
        self._schema = schema
        self._instruments = {_instruments(provider): provider for provider in providers}
        self._readers: dict[str, Reader] = {}
        self._seen: dict[str, set[str]] = {label: set() for label in LABEL_LIMITS}

    @property
    def is_on(self) -> bool:
        """If not, what is costly to measure can be left out."""
        return any(is_real(provider or metrics.get_meter_provider()) for provider in self._instruments.values())

    def add(self, metric: Metric, value: float, *labels: str) -> None:
        """To a counter or a histogram."""
        self.add_each(metric, [value], *labels)

    def add_each(self, metric: Metric, values: Sequence[float], *labels: str) -> None:
        attributes = self._attributes(metric, labels)
        for instruments, provider in self._instruments.items():
            if write_many := instruments.write_many.get(metric.name):
                write_many(values, attributes)
            elif is_real(provider or metrics.get_meter_provider()):
                write = instruments.write[metric.name]
                for value in values:
                    write(value, attributes)

    def seed(self, metric: Metric, *labels: str) -> None:
        """A counter that began at 1 would show no rate for its first event."""
        self.add(metric, 0, *labels)

    def observe(self, metric: Metric, reader: Reader) -> None:
        """The reader is called from other threads, and must not wait for anything."""
        self._readers[metric.name] = reader
        for each in self._instruments:
            each.owners.add(self)

    def read(self, metric: Metric) -> list[tuple[dict[str, str], float]]:
        found = self._readers[metric.name]() if metric.name in self._readers else None
        series = found if isinstance(found, Mapping) else {} if found is None else {(): found}
        return [(self._attributes(metric, labels), value) for labels, value in series.items()]

    def close(self) -> None:
        for each in self._instruments:
            each.owners.discard(self)

    def _attributes(self, metric: Metric, labels: Labels) -> dict[str, str]:
        attributes = {"schema": self._schema}
        for name, value in zip(metric.labels, labels, strict=True):
            if (seen := self._seen.get(name)) is not None and value not in seen:
                if len(seen) < LABEL_LIMITS[name]:
                    seen.add(value)
                else:
                    value = OTHER
            attributes[name] = value
        return attributes
