"""The built-in signals of the process: loop lag, CPU and memory."""

import math
import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import median_low

import psutil

from tidegate.overload.thresholds import DEFAULTS, Step

_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


class ProcessSignals:
    def __init__(self, root: Path = Path("/"), memory_steps: Sequence[Step] = ()) -> None:
        self.memory_alert = False
        """Memory is high, and pausing would free none of it. It stands until memory is under its exit."""
        self._high = False
        self._memory = 0.0
        self._lowest = (memory_steps or DEFAULTS["memory"].steps())[0]
        self._root = root
        self._lags: deque[float] = deque(maxlen=5)
        self._measured = -math.inf
        self._cpu = time.process_time()

    def measure(self, now: float, loop_lag: float, buffered: bool) -> dict[str, float]:
        # The median of five ticks: one long pause, such as an import, is over by the time it is seen.
        self._lags.append(loop_lag)
        readings = {"loop_lag": median_low([*self._lags, 0, 0, 0, 0][:5])}
        if (elapsed := now - self._measured) >= 1:
            with suppress(OSError):  # A flood of connections may leave no file descriptor to read it with.
                self._memory = _memory(self._root)
            cpu, memory = time.process_time(), self._memory
            self._high = memory >= self._lowest.enter or (self._high and memory > self._lowest.exit)
            # Work that resumes fills the buffers again, which must not bring the pause back.
            self.memory_alert = self._high and (self.memory_alert or not buffered)
            readings |= {"cpu": (cpu - self._cpu) / elapsed, "memory": 0.0 if self.memory_alert else memory}
            self._measured, self._cpu = now, cpu
        return readings


def _memory(root: Path) -> float:
    """The share in use of the tightest cgroup limit, less reclaimable cache; else ours of the machine's."""
    process, machine = _process_and_machine(os.getpid())
    shares = [process.memory_info().rss / machine]
    for folder, limit_file, usage_file, cache_keys in _memory_cgroups(root):
        try:
            limit = int((folder / limit_file).read_text())
            if 0 < limit < machine:
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                reclaimable = sum(int(stat.get(key, 0)) for key in cache_keys)
                shares.append((int((folder / usage_file).read_text()) - reclaimable) / limit)
        except OSError, ValueError:  # No such group in this container, or its limit is "max".
            continue
    return max(shares)


@cache
def _process_and_machine(pid: int) -> tuple[psutil.Process, int]:
    return psutil.Process(pid), psutil.virtual_memory().total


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
