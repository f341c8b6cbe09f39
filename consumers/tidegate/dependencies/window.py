"""The calls that ended under one concurrency limit, summed up with their uncertainty."""

import math
from typing import TypeVar

from tidegate.dependencies.calls import Calls

SLACK = 0.0005
"""Seconds added to every latency before two are compared, so that microsecond jitter means nothing."""
_SAMPLE = 256
"""Latencies read from one tick. They give its mean to about 5%, in 15 µs."""
_LONGEST_SPAN = 8
"""In mean latencies. One call in ten costing 20 times more needs 5; a lone hung call must not count."""

T = TypeVar("T")


def thinned(values: list[T], most: int = _SAMPLE) -> list[T]:
    return values[:: len(values) // most + 1]


class Window:
    def __init__(self, limit: int, opened: float) -> None:
        self.limit = limit
        self.opened = opened
        self.seconds = 0.0
        self.succeeded = 0
        self.lost = 0
        self.saturated = False
        self.samples = 0
        self._roots = self._sum = self._squares = 0.0

    def add(self, calls: Calls, now: float) -> None:
        latencies = thinned(calls.latencies)
        self.seconds = now - self.opened
        self.succeeded += len(calls.latencies)
        self.lost += len(calls.timeouts) + len(calls.push_backs) + calls.failures
        self.saturated |= calls.saturated
        self.samples += len(latencies)
        self._roots += sum(map(math.sqrt, latencies))
        self._sum += sum(latencies)
        self._squares += math.hypot(*latencies) ** 2

    @property
    def mean(self) -> float:
        return self._sum / self.samples if self.samples else 0.0

    @property
    def score(self) -> float:
        """The logarithm of typical latency, which is the squared mean of square roots.

        A plain mean lets a few dear calls hide a queue in front of all the others. A median misses a
        queue that only the cache misses stand in.
        """
        return math.log((self._roots / max(self.samples, 1)) ** 2 + SLACK)

    @property
    def error(self) -> float:
        """The standard error of `score`, padded so that a few calls that happen to agree prove little."""
        if self.samples < 2:
            return math.inf
        typical = (self._roots / self.samples) ** 2
        variance = 4 * typical * max(self.mean - typical, 0) / (typical + SLACK) ** 2
        return math.sqrt((variance + 0.5 / self.samples) / (self.samples - 1))

    @property
    def span(self) -> float:
        """How long a call that is running now takes in all: the time a new limit needs to show."""
        return min(self._squares / self._sum, _LONGEST_SPAN * self.mean) if self._sum else 0.0

    @property
    def loss(self) -> float:
        return self.lost / (self.lost + self.succeeded) if self.lost else 0.0

    @property
    def served(self) -> float:
        """How many successful calls ran at once, by Little's law."""
        return self.succeeded * self.mean / self.seconds if self.seconds else 0.0
