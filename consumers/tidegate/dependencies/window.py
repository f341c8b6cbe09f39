"""The calls that ended under one concurrency limit, summed up with their uncertainty."""

import math
from collections import deque
from statistics import median_high

from tidegate.dependencies.calls import Calls

SLACK = 0.0005
"""Seconds added to every latency before two are compared, so that microsecond jitter means nothing."""
_SAMPLE = 256
"""Latencies read from one tick. They give its mean to about 5%, in 15 µs."""
_LEAST = 0.25
"""Of the median: what a call counts as at least, so that a few which do nothing barely move the score."""
_REMEMBERED = 5
"""Windows behind a `Shape`. Their median ignores the two that straddle a change in the dependency."""
TELLING = 10
"""Calls in a window that says something of their spread."""
_LONGEST_TAIL = 8
"""In mean latencies. One call in ten costing 20 times more needs 5; a lone hung call must not count."""
LONG = 1.5
"""Seconds. A longer look at calls that are few or uneven costs more goodput than its precision is worth."""
BRIEF = 0.5
"""Seconds. Most stalls, such as a collection of garbage, are over sooner."""
_MANY = 100
_HAND_OVER = 0.01
"""Seconds for which a permit may be held besides its call, as on the way to a thread."""
_BY_CHANCE = 4
"""Calls that may run beyond twice their mean number."""
_SKEW = 2.5
"""The most that the mean may be over the score. One call in ten costing 20 times more makes it 1.9."""
_DOUBT = 0.5
"""Variance of an imagined extra call, so that a few calls that happen to agree prove little."""


def thinned[T](values: list[T], most: int = _SAMPLE) -> list[T]:
    return values[:: len(values) // most + 1]


class Shape:
    """How uneven latencies have been of late. A short window may hold none of the rare, dear calls."""

    def __init__(self) -> None:
        self.variance = 0.0
        self.tail = 1.0
        self._recent: deque[tuple[float, float]] = deque([(self.variance, self.tail)], _REMEMBERED)

    def learn(self, window: Window) -> None:
        if window.samples >= TELLING:
            self._recent.append((window.variance, window.tail))
            self.variance, self.tail = map(median_high, zip(*self._recent, strict=True))


class Window:
    def __init__(self, limit: int, opened: float, shape: Shape) -> None:
        self._shape = shape
        self.limit = limit
        self.opened = opened
        self.seconds = 0.0
        self.succeeded = 0
        self.lost = 0
        self.saturated = False
        self._running = math.inf
        """The fewest calls that were running after a tick."""
        self.samples = 0
        self.pooled: tuple[float, float] | None = None
        """The `score` and `error` of these calls together with other replicas'."""
        self._sum = self._squares = self._sizes = self._size_squares = 0.0
        self._fourth_roots = self._by_size = self._roots = self._ratios = self._slowest = 0.0
        """Of each latency over its call's size."""

    def add(self, calls: Calls, now: float) -> None:
        latencies = thinned(calls.latencies)
        self.seconds = now - self.opened
        self.succeeded += len(calls.latencies)
        self.lost += calls.ended - len(calls.latencies)
        self.saturated |= calls.saturated
        self._running = min(self._running, calls.in_flight)
        self.samples += len(latencies)
        sizes = calls.sizes or [1.0] * len(latencies)
        self._sum += sum(latencies)
        self._squares += math.hypot(*latencies) ** 2
        self._sizes += sum(sizes)
        self._size_squares += math.hypot(*sizes) ** 2
        ratios = [(latency + SLACK) / size for latency, size in zip(latencies, sizes, strict=True)]
        least = median_high(ratios) * _LEAST if ratios else 0.0
        fourth_roots = [(ratio if ratio > least else least) ** 0.25 for ratio in ratios]
        self._fourth_roots += sum(fourth_roots)
        self._by_size += math.sumprod(fourth_roots, sizes)
        self._roots += math.hypot(*fourth_roots) ** 2
        self._ratios += sum(ratios)
        self._slowest = max([self._slowest, *ratios])

    @property
    def mix(self) -> float:
        """The logarithm of the calls' mean size."""
        return math.log(self._sizes / self.samples) if self.samples else 0.0

    @property
    def mean(self) -> float:
        return self._sum / self.samples if self.samples else 0.0

    @property
    def score(self) -> float:
        """The logarithm of typical latency, which is the mean of fourth roots, to the fourth.

        A plain mean lets a few dear calls hide a queue in front of all the others. A median misses a
        queue that only the cache misses stand in. So do fourth roots, once misses take most of the time.
        """
        return self.pooled[0] if self.pooled else math.log(max(self._typical, self._skewed) or SLACK)

    @property
    def error(self) -> float:
        """The standard error of `score`."""
        return (
            self.pooled[1] if self.pooled else self._standard_error(max(self.variance, self._shape.variance))
        )

    @property
    def variance(self) -> float:
        """Of the score of one call."""
        if not self._roots:
            return 0.0
        if self._skewed > self._typical:
            return self.tail - 1
        spread = self._roots * self.samples / self._fourth_roots**2 - 1
        return 16 * spread * (3 + self._size_squares * self.samples / self._sizes**2) / 4

    @property
    def tail(self) -> float:
        """The latency of a call found running, over the mean: 1 if all are alike, 2 if exponential."""
        return min(self._squares * self.samples / self._sum**2, _LONGEST_TAIL) if self._sum else 1

    @property
    def goodput(self) -> float:
        """The logarithm of successes a second while the limit is in full use, by Little's law."""
        return math.log(self.limit * max(1 - self.loss, 0.01) / (self.mean or SLACK)) + self.mix

    @property
    def goodput_error(self) -> float:
        return self._standard_error(self.uneven - 1)

    @property
    def uneven(self) -> float:
        """The `tail` of these calls, or of those before if it was longer."""
        return max(self.tail, self._shape.tail)

    @property
    def ended(self) -> int:
        return self.succeeded + self.lost

    @property
    def flowing(self) -> bool:
        """Whether calls that succeed held most of the permits in use, rather than calls that hang."""
        return self.succeeded > 0 and (not self.saturated or self.served > self.limit / 2)

    @property
    def outstanding(self) -> bool:
        """Whether most running calls are far longer than these, and have yet to show their latency."""
        return math.inf > self._running > 2 * self.rate * (self.mean + _HAND_OVER) + _BY_CHANCE

    @property
    def turnover(self) -> float:
        """How long a permit is held, whatever becomes of its call."""
        return max(self.used * self.seconds / self.ended, self.mean, SLACK)

    @property
    def span(self) -> float:
        """How long a call that is running now takes in all: the time a new limit needs to show."""
        return self._shape.tail * self.mean

    @property
    def loss(self) -> float:
        """The share of calls that timed out, were pushed back or failed."""
        return self.lost / self.ended if self.lost else 0.0

    @property
    def rate(self) -> float:
        """Successes a second, as counted."""
        return self.succeeded / self.seconds if self.seconds else 0.0

    @property
    def served(self) -> float:
        """How many successful calls ran at once."""
        return self.rate * self.mean

    @property
    def used(self) -> float:
        """The part of the limit that was in use. Arrivals that come at random peak at twice their mean."""
        return self.limit if self.saturated else min(self.limit, 2 * self.served + 1)

    @property
    def ample(self) -> bool:
        """Fewer calls may hold none of the rare, dear ones, and so look both quick and precise."""
        return self.seconds >= LONG or self.samples + self.lost >= _MANY

    @property
    def hopeless(self) -> bool:
        """Whether next to nothing succeeded: an outage, from which no latency can be learnt."""
        return self.lost >= 3 and self.loss > 0.9 and self.served < self.limit / 10

    @property
    def _typical(self) -> float:
        """Half by the number of calls and half by their time, so that no kind hides the queue of another."""
        if not self.samples:
            return 0.0
        return ((self._fourth_roots / self.samples + self._by_size / self._sizes) / 2) ** 4

    @property
    def _skewed(self) -> float:
        """The slowest call is left out, because one alone is no queue."""
        return (self._ratios - self._slowest) / self.samples / _SKEW if self.samples else 0.0

    def _standard_error(self, variance: float) -> float:
        if self.samples < 2:
            return math.inf
        return math.sqrt((max(variance, 0) + _DOUBT / self.samples) / (self.samples - 1))
