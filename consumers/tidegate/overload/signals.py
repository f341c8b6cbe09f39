"""The built-in signals of a dependency."""

import math
from collections import deque
from operator import truediv
from typing import NamedTuple

from tidegate.dependencies.calls import Calls
from tidegate.dependencies.window import thinned

_WINDOW = 2.0
"""Seconds of calls behind a reading, if they are enough: long enough to outvote one stall."""
_ENOUGH = 20
"""Calls behind a reading. The median of 20 exponential latencies is 3x too high once in 10,000."""
_OLDEST = 60.0
"""Seconds after which a call says nothing about the present, however few there are."""
_PERIOD = 0.45
"""Seconds between readings: every fifth tick."""
_SHORTEST_NORM = 0.004
"""Latency is compared with at least this, since a busy machine delays any call by milliseconds."""
_FIRST_CALLS = 1.0
"""Seconds of calls that set no lasting norm. After a crash they are repeats, which may return at once."""
_NORM_RISES = 200.0
"""Time constant in seconds: a tenfold slowdown reads as under 2x, and so NORMAL, within 5 minutes."""
_NORM_FALLS = 20.0
"""Time constant in seconds: slow enough that the limit's short probes do not become the norm."""


class _Tick(NamedTuple):
    at: float
    latencies: list[float]
    ratios: list[float]
    """Each over the size of its kind of call."""
    succeeded: int
    ended: int
    timeouts: int
    push_backs: int
    refusals: int
    retries: int


class _Norm:
    def __init__(self) -> None:
        self.value: float | None = None
        self._readings = 0

    def compare(self, ordered: list[float], rank: int, least: float, elapsed: float, *, first: bool) -> float:
        """Returns the one at `rank` over the norm, and moves that toward their median."""
        median = ordered[len(ordered) // 2]
        typical = max(median, least)
        norm = typical if self.value is None or first else self.value
        ratio = ordered[rank] / max(norm, least)
        self._readings += 1
        weight = min(elapsed, _WINDOW * 5) / (_NORM_RISES if median > norm else _NORM_FALLS)
        if ratio < 2:
            weight = max(weight, 1 / self._readings)
        self.value = norm * (typical / norm) ** weight
        return ratio


class DependencySignals:
    def __init__(self) -> None:
        self._plain, self._sized = _Norm(), _Norm()
        self._ticks: deque[_Tick] = deque()
        self._count = 0
        self._fresh = False
        self._measured = -math.inf
        self._began = math.inf

    @property
    def norm(self) -> float | None:
        """The median latency that counts as healthy."""
        return self._plain.value

    def measure(self, calls: Calls, now: float) -> dict[str, float]:
        """New readings, about twice a second while calls end."""
        succeeded, timeouts, push_backs = len(calls.latencies), len(calls.timeouts), len(calls.push_backs)
        ended = calls.ended + calls.refusals
        if ended or calls.retries:
            sample = thinned(thinned(calls.latencies), 64)
            ratios = (
                list(map(truediv, sample, thinned(calls.sizes, 64), strict=True)) if calls.sizes else sample
            )
            tick = _Tick(
                now, sample, ratios, succeeded, ended, timeouts, push_backs, calls.refusals, calls.retries
            )
            self._ticks.append(tick)
            self._count += ended
            self._fresh, self._began = True, min(self._began, now)
        if not self._fresh or now - self._measured < _PERIOD:
            return {}
        elapsed, self._measured, self._fresh = now - self._measured, now, False
        ticks = self._ticks
        while ticks and now - ticks[0].at > (_WINDOW if self._count - ticks[0].ended >= _ENOUGH else _OLDEST):
            self._count -= ticks.popleft().ended
        # One timeout among three calls is not a third of the traffic.
        count = max(self._count, _ENOUGH)
        return self._latency(elapsed) | {
            "timeouts": max(sum(tick.timeouts for tick in ticks) - 1, 0) / count,
            "push_back": sum(tick.push_backs for tick in ticks) / count,
            "refusals": max(sum(tick.refusals for tick in ticks) - 1, 0) / count,
            "retry_ratio": min(sum(tick.retries for tick in ticks) / count, 1),
        }

    def _latency(self, elapsed: float) -> dict[str, float]:
        latencies = sorted(latency for tick in self._ticks for latency in tick.latencies)
        if not latencies:
            return {}
        count = len(latencies)
        readings = {"latency_p50": latencies[count // 2], "latency_p99": latencies[count * 99 // 100]}
        # The low end of the median's 95% confidence interval, so that chance raises no level.
        rank = math.floor(count / 2 - math.sqrt(count) + 0.5)
        if rank < 0 or count < 5:
            return readings
        ratios = sorted(ratio for tick in self._ticks for ratio in tick.ratios)
        size = latencies[count // 2] / ratios[count // 2] if ratios[count // 2] else 1
        first = self._ticks[0].at < self._began + _FIRST_CALLS
        # The kinds of call may excuse a rise. They are only estimates, so they never make one.
        readings["latency_ratio"] = min(
            self._plain.compare(latencies, rank, _SHORTEST_NORM, elapsed, first=first),
            self._sized.compare(ratios, rank, _SHORTEST_NORM / size, elapsed, first=first),
        )
        return readings
