"""The built-in signals of a dependency and of the process."""

import math
import time
from collections import deque
from functools import cache
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import psutil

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
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


class _Tick(NamedTuple):
    at: float
    latencies: list[float]
    succeeded: int
    ended: int
    timeouts: int
    push_backs: int
    refusals: int
    retries: int


class DependencySignals:
    def __init__(self) -> None:
        self.norm: float | None = None
        """The median latency that counts as healthy."""
        self._ticks: deque[_Tick] = deque()
        self._count = 0
        self._fresh = False
        self._measured = -math.inf
        self._began = math.inf
        self._readings = 0

    def measure(self, calls: Calls, now: float) -> dict[str, float]:
        """New readings, about twice a second while calls end."""
        succeeded, timeouts, push_backs = len(calls.latencies), len(calls.timeouts), len(calls.push_backs)
        ended = succeeded + timeouts + push_backs + calls.failures + calls.refusals
        if ended or calls.retries:
            sample = thinned(calls.latencies, 64)
            tick = _Tick(now, sample, succeeded, ended, timeouts, push_backs, calls.refusals, calls.retries)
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
        median = latencies[count // 2]
        readings = {"latency_p50": median, "latency_p99": latencies[count * 99 // 100]}
        # The low end of the median's 95% confidence interval, so that chance raises no level.
        rank = math.floor(count / 2 - math.sqrt(count) + 0.5)
        if rank < 0 or count < 5:
            return readings
        typical = max(median, _SHORTEST_NORM)
        norm = typical if self.norm is None or self._ticks[0].at < self._began + _FIRST_CALLS else self.norm
        readings["latency_ratio"] = latencies[rank] / norm
        self._readings += 1
        weight = min(elapsed, _WINDOW * 5) / (_NORM_RISES if median > norm else _NORM_FALLS)
        if readings["latency_ratio"] < 2:
            weight = max(weight, 1 / self._readings)
        self.norm = norm * (typical / norm) ** weight
        return readings


class ProcessSignals:
    def __init__(self, root: Path = Path("/")) -> None:
        self.memory_alert = False
        """Memory is nearly full although our buffers are empty, so pausing would free nothing."""
        self._root = root
        self._lags: deque[float] = deque(maxlen=5)
        self._measured = -math.inf
        self._cpu = time.process_time()

    def measure(self, now: float, loop_lag: float, buffered: bool) -> dict[str, float]:
        # The median of five ticks: one long pause, such as an import, is over by the time it is seen.
        self._lags.append(loop_lag)
        readings = {"loop_lag": median_low([*self._lags, 0, 0, 0, 0][:5])}
        if (elapsed := now - self._measured) >= 1:
            cpu, memory = time.process_time(), _memory(self._root)
            self.memory_alert = memory >= 0.8 and not buffered
            readings |= {"cpu": (cpu - self._cpu) / elapsed, "memory": 0.0 if self.memory_alert else memory}
            self._measured, self._cpu = now, cpu
        return readings


def _memory(root: Path) -> float:
    """The share in use of the tightest cgroup limit, less reclaimable cache; else ours of the machine's."""
    machine = psutil.virtual_memory().total
    shares = [psutil.Process().memory_info().rss / machine]
    for folder, limit_file, usage_file, cache_keys in _memory_cgroups(root):
        try:
            limit = int((folder / limit_file).read_text())
            if 0 < limit < machine:
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                reclaimable = sum(int(stat.get(key, 0)) for key in cache_keys)
                shares.append((int((folder / usage_file).read_text()) - reclaimable) / limit)
        except (OSError, ValueError):  # No such group in this container, or its limit is "max".
            continue
    return max(shares)


@cache
def _memory_cgroups(root: Path) -> list[tuple[Path, str, str, tuple[str, str]]]:
    """This process's cgroup and its ancestors, of either version, with the files that describe them."""
    membership = root / "proc/self/cgroup"
    found = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in _CGROUP_FILES:
            own = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / controllers
            found += [(mount / group, *_CGROUP_FILES[controllers]) for group in (own, *own.parents)]
    return found
