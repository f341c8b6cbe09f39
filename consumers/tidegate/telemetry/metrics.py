"""The Prometheus collector. Nothing is counted for it per message: it reads the engine when scraped."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from itertools import accumulate, chain
from typing import Protocol

from prometheus_client import registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from tidegate.runtime.engine import Engine
from tidegate.telemetry.catalog import METRICS
from tidegate.telemetry.health import stood_still
from tidegate.telemetry.histogram import BOUNDS, Histogram
from tidegate.telemetry.samples import Sample, Sampler
from tidegate.telemetry.snapshot import Status
from tidegate.telemetry.status import fresh, status

# Together well inside a scrape timeout of 5 s, which is the shortest in common use.
_BROKER_WAIT = 1.0
_LOOP_WAIT = 2.5


class Runs(Protocol):
    """An `App`."""

    @property
    def engine(self) -> Engine | None: ...


class Collector(registry.Collector):
    """The metrics of one or more apps, for any registry: `REGISTRY.register(Collector(app))`.

    It may be scraped from any thread. An app that is not running has no samples.
    """

    def __init__(self, *apps: Runs) -> None:
        self._readers = [_Reader(app) for app in apps]

    def describe(self) -> Iterator[Metric]:
        return (_family(name, {}) for name in METRICS)

    def collect(self) -> Iterator[Metric]:
        found: dict[str, dict[tuple[str, ...], list[float | Histogram]]] = defaultdict(dict)
        for name, labels, value in chain.from_iterable(reader.read() for reader in self._readers):
            found[name].setdefault(labels, []).append(value)
        return (_family(name, found[name]) for name in METRICS)


class _Reader:
    def __init__(self, app: Runs) -> None:
        self._app = app
        self._sampler: Sampler | None = None
        self._latest: list[Sample] = []
        self._reading: Future[None] | None = None

    def read(self) -> Iterator[Sample]:
        """While the loop is blocked, the figures are those of the last scrape."""
        engine = self._app.engine
        if engine is None or engine.governor.loop.is_closed():
            self._sampler, self._latest, self._reading = None, [], None
            return
        if asyncio._get_running_loop() is engine.governor.loop:
            self._take(engine, status(engine))
        else:
            if (reading := self._reading) is None or reading.done():
                reading = asyncio.run_coroutine_threadsafe(self._take_fresh(engine), engine.governor.loop)
                self._reading = reading
            with suppress(TimeoutError, CancelledError):
                reading.result(_LOOP_WAIT)
        for name, labels, value in (*self._latest, ("loop_stalled_seconds", (), stood_still(engine))):
            yield name, (engine.settings.group or "", *labels), value

    async def _take_fresh(self, engine: Engine) -> None:
        self._take(engine, await fresh(engine, _BROKER_WAIT))

    def _take(self, engine: Engine, now: Status) -> None:
        if self._sampler is None or self._sampler.engine is not engine:
            self._sampler = Sampler(engine)
        self._latest = list(self._sampler.samples(now))


def _family(name: str, series: dict[tuple[str, ...], list[float | Histogram]]) -> Metric:
    metric = METRICS[name]
    name, names = f"tidegate_{name}", ("group", *metric.labels)
    if metric.kind == "histogram":
        histograms = HistogramMetricFamily(name, metric.meaning, labels=names)
        for labels, values in series.items():
            parts = [value for value in values if isinstance(value, Histogram)]
            histograms.add_metric(labels, _buckets(parts), sum(part.sum for part in parts))
        return histograms
    family = (CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily)(
        name, metric.meaning, labels=names
    )
    for labels, values in series.items():
        numbers = [float(value) for value in values if not isinstance(value, Histogram)]
        family.add_metric(labels, max(numbers) if metric.highest else sum(numbers))
    return family


_EDGES = [*map(floatToGoString, BOUNDS), "+Inf"]


def _buckets(parts: Sequence[Histogram]) -> list[tuple[str, float]]:
    counts = zip(*(accumulate(part.counts) for part in parts), strict=True)
    return [(edge, sum(count)) for edge, count in zip(_EDGES, counts, strict=True)]
