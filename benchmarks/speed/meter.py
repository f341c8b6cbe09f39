"""Times a contender from a thread beside it, so all are timed alike and none pays by the message."""

import statistics
import time
from typing import NamedTuple

from .handlers import handled, moving, overlaps
from .job import Job
from .workloads import PUBLISH_RATE, Backlog

# The window opens this long after the first message, or at a tenth of the backlog if that comes sooner.
_WARM_UP = 0.2
_OPENS_AT = 0.1
# It closes before the tail of the backlog, where some partitions are empty and only retries are left.
_CLOSES_AT = 0.9
# Each look takes the interpreter's lock for some microseconds: about 0.2% of a core at this pace.
_LOOK_EVERY = 0.02
_START_TIMEOUT = 120
_FINISH_TIMEOUT = 15
_CATCHING_UP = 2
# Long enough for the last commits and acks to have gone out.
_SETTLING = 0.5


class Failed(Exception):
    pass


class Sample(NamedTuple):
    done: int
    wall: float
    cpu: float


def _sample() -> Sample:
    return Sample(len(handled), time.perf_counter(), time.process_time())


def _until(count: float, seconds: float) -> Sample:
    """Wait until that many messages are handled, for at most that long."""
    deadline = time.perf_counter() + seconds
    while (now := _sample()).done < count and now.wall < deadline:
        time.sleep(_LOOK_EVERY)
    return now


def _on_progress(count: float, seconds: float) -> Sample:
    """The same, and then until the next message. So a window holds whole bursts, with their fetching."""
    now = _until(count, seconds)
    return now if now.done >= count else _until(now.done + 1, _FINISH_TIMEOUT)


def started() -> None:
    deadline = time.monotonic() + _START_TIMEOUT
    while not handled and not moving:
        time.sleep(_LOOK_EVERY / 4)
        if time.monotonic() > deadline:
            raise Failed(f"nothing was handled in {_START_TIMEOUT} s")


def measure(job: Job) -> dict[str, float]:
    return {"latency": _latency, "idle": _idle}.get(job.workload.mode, _throughput)(job)


def _throughput(job: Job) -> dict[str, float]:
    backlog = job.workload.backlog
    if job.workload.mode == "redrive":
        # Timed from its start, or a contender that moves all before it handles any would get the moving free.
        first, last = _sample(), _on_progress(backlog.count * _CLOSES_AT, 2 * job.seconds)
    else:
        first = _on_progress(backlog.count * _OPENS_AT, _WARM_UP)
        last = _on_progress(backlog.count * _CLOSES_AT, job.seconds)
    if (done := last.done - first.done) == 0:
        raise Failed("nothing was handled while the clock ran")
    _check(backlog)
    seconds = last.wall - first.wall
    return {"rate": done / seconds, "cpu_us": (last.cpu - first.cpu) / done * 1e6, "seconds": seconds}


def _latency(job: Job) -> dict[str, float]:
    """Timed once the contender has caught up with what was published while it started."""
    ready = time.monotonic_ns() + _WARM_UP * 1e9
    deadline = time.monotonic() + _FINISH_TIMEOUT
    while (latest := handled[-1])[1] < ready:
        if time.monotonic() > deadline:
            raise Failed(f"it stayed {(latest[0] - latest[1]) / 1e9:.1f} s behind")
        time.sleep(_LOOK_EVERY)
    deadline = time.monotonic() + _CATCHING_UP
    while handled[-1][0] - handled[-1][1] > _LOOK_EVERY * 1e9 and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY)
    first = len(handled)
    wanted = max(2, PUBLISH_RATE * job.seconds)
    time.sleep(job.seconds)
    _until(first + wanted, _FINISH_TIMEOUT)
    if len(delays := [start - sent for start, sent in handled[first:]]) < wanted:
        raise Failed(f"only {len(delays)} messages were handled")
    cuts = statistics.quantiles(delays, n=100, method="inclusive")
    return {"p50_ms": cuts[49] / 1e6, "p99_ms": cuts[98] / 1e6}


def _idle(job: Job) -> dict[str, float]:
    _until(job.workload.backlog.count, _FINISH_TIMEOUT)
    _check(job.workload.backlog)
    time.sleep(_SETTLING)
    first = _sample()
    time.sleep(job.seconds)
    last = _sample()
    return {"cpu_percent": (last.cpu - first.cpu) / (last.wall - first.wall) * 100}


def _check(backlog: Backlog) -> None:
    """Every message up to the furthest one reached in each partition must be handled: once, and in order."""
    numbers = list(map(int, handled[:]))
    logs = list(map(backlog.log, range(max(numbers) + 1)))
    reached = {logs[number]: number for number in sorted(numbers)}
    missing = {number for number, log in enumerate(logs) if number < reached.get(log, 0)}.difference(numbers)
    deadline = time.monotonic() + _FINISH_TIMEOUT
    while missing:
        if time.monotonic() > deadline:
            raise Failed(f"{len(missing):,} messages were passed over")
        time.sleep(_LOOK_EVERY)
        later = list(map(int, handled[len(numbers) :]))
        numbers += later
        missing.difference_update(later)
    if repeats := len(numbers) - len(set(numbers)):
        raise Failed(f"{repeats:,} messages were handled twice")
    if overlaps:
        raise Failed(f"{len(overlaps):,} messages overlapped another of their key")
    if backlog.keys:
        latest: dict[int, int] = {}
        for number, key in zip(numbers, map(backlog.key, numbers), strict=True):
            if latest.get(key, -1) > number:
                raise Failed("messages were handled out of key order")
            latest[key] = number
