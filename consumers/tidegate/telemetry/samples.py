"""From one engine to the values of its metrics, with a bounded number of label values."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator

from tidegate.overload.governor import PROCESS
from tidegate.reasons import PARKED, Reason
from tidegate.runtime.engine import Engine
from tidegate.telemetry.catalog import DEFERRED, DROPPED, PAUSED
from tidegate.telemetry.histogram import Histogram
from tidegate.telemetry.snapshot import DependencyStatus, HandlerStatus, SourceStatus, Status

Sample = tuple[str, tuple[str, ...], float | Histogram]
"""A metric's name, its label values after `group`, and its value."""

OTHER = "(other)"
# Each takes about 55 series. A pattern can match any number.
MOST_SOURCES = 100
# Prometheus keeps every series that it has seen, so names are bounded over time and not only in each scrape.
MOST_TENANTS = 100
_TENANT_KEPT = 3600.0
# More than the smallest read-ahead, so that a tenant is not named for one passing burst.
LEAST_TENANT_BACKLOG = 100


class Sampler:
    """Make it and use it on the engine's loop. From then on it records the calls to dependencies."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._times: dict[str, Histogram] = defaultdict(Histogram)
        self._failures: Counter[tuple[str, Reason]] = Counter()
        self._tenants: dict[tuple[str, str], float] = {}
        engine.governor.before_tick.append(self._record)

    def samples(self, status: Status) -> Iterator[Sample]:
        now = self.engine.clock.now()
        self._tenants = {name: seen for name, seen in self._tenants.items() if now - seen < _TENANT_KEPT}
        yield "process_level", (), status.level
        yield "connected", (), status.connected
        for signal, value in status.signals.items():
            yield "signal", (PROCESS, signal), value
        for dependency in status.dependencies:
            yield from self._dependency(dependency)
        # The engine never forgets a source, so each keeps its label and no counter falls.
        for index, source in enumerate(status.sources):
            label = source.name if index < MOST_SOURCES else OTHER
            yield from _source(label, source)
            for handler, route in zip(source.handlers, self.engine.intakes[source.name].routes, strict=True):
                yield from _handler(label, handler, route.times)
            for tenant in source.tenants:
                if (backlog := tenant.held + tenant.set_aside) >= LEAST_TENANT_BACKLOG:
                    yield "tenant_backlog_messages", self._tenant((label, tenant.name or ""), now), backlog

    def _tenant(self, labels: tuple[str, str], now: float) -> tuple[str, str]:
        if labels not in self._tenants and len(self._tenants) >= MOST_TENANTS:
            return labels[0], OTHER
        self._tenants[labels] = now
        return labels

    def _dependency(self, dependency: DependencyStatus) -> Iterator[Sample]:
        name = dependency.name
        yield "dependency_level", (name,), dependency.level
        yield "dependency_limit", (name,), dependency.limit
        yield "dependency_in_flight", (name,), dependency.in_flight
        yield "dependency_breaker_open", (name,), dependency.breaker_open
        yield "dependency_call_seconds", (name,), _copied(self._times[name])
        if dependency.rate_limit is not None:
            yield "dependency_rate_limit", (name,), dependency.rate_limit
        for reason in Reason.ERROR, Reason.TIMEOUT, Reason.OVERLOADED, Reason.REFUSED:
            yield "dependency_failures_total", (name, reason.value), self._failures[name, reason]
        for signal, value in dependency.signals.items():
            yield "signal", (name, signal), value

    def _record(self, now: float) -> None:
        """Runs just before the governor takes these calls away."""
        for name, bulkhead in self.engine.governor.bulkheads.items():
            calls = bulkhead.calls
            if calls.latencies:
                self._times[name].add(calls.latencies)
            if calls.failures or calls.timeouts or calls.push_backs or calls.refusals:
                self._failures[name, Reason.ERROR] += calls.failures
                self._failures[name, Reason.TIMEOUT] += len(calls.timeouts)
                self._failures[name, Reason.OVERLOADED] += len(calls.push_backs)
                self._failures[name, Reason.REFUSED] += calls.refusals


def _source(label: str, source: SourceStatus) -> Iterator[Sample]:
    yield "offered_total", (label,), source.offered
    yield "set_aside_messages", (label,), source.set_aside
    yield "held_messages", (label,), source.held
    yield "held_bytes", (label,), source.held_bytes
    yield "read_ahead_messages", (label,), source.read_ahead
    yield "queue_age_seconds", (label,), source.queue_age
    yield "source_owned", (label,), source.owns
    if source.backlog is not None:
        yield "backlog_messages", (label,), source.backlog + source.held
    for reason in source.troubles:
        yield "source_trouble", (label, reason), 1
    for name, usual, counts in (
        ("deferred_total", DEFERRED, source.deferred),
        ("parked_total", PARKED, source.parked),
        ("dropped_total", DROPPED, source.dropped),
    ):
        for reason, count in ({one.value: 0 for one in usual} | counts).items():
            yield name, (label, reason), count


def _handler(source: str, handler: HandlerStatus, times: Histogram) -> Iterator[Sample]:
    labels = source, handler.name, handler.priority
    yield "admitted_total", labels, handler.admitted
    yield "handled_total", labels, handler.handled
    yield "handler_seconds", labels, _copied(times)
    yield "handler_running", labels, handler.running
    yield "handler_level", labels, handler.level
    yield "handler_tenants_held_back", labels, handler.held_back_count
    for reason in PAUSED:
        yield "handler_paused", (*labels, reason.value), handler.paused == reason


def _copied(histogram: Histogram) -> Histogram:
    """Another thread will read it."""
    copied = copy.copy(histogram)
    copied.counts = list(histogram.counts)
    return copied
