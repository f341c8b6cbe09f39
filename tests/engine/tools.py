"""Small things that the engine's tests share."""

import asyncio
from collections import defaultdict
from contextlib import contextmanager

import looptime


def run_virtually(main):
    with asyncio.Runner(loop_factory=lambda: looptime.new_event_loop(noop_cycles=0)) as runner:
        return runner.run(main)


def now():
    return asyncio.get_running_loop().time()


def bodies(items):
    return [getattr(item, "message", item).body for item in items]


def reasons(outcomes):
    return [outcome.reason for outcome in outcomes]


async def until(condition, within):
    """Returns the virtual seconds that it took."""
    began = now()
    while not condition():
        assert now() - began < within, f"not within {within} s"
        await asyncio.sleep(0.05)
    return now() - began


class Gauge:
    """How many are inside at once."""

    def __init__(self):
        self.inside = self.peak = 0

    def __enter__(self):
        self.inside += 1
        self.peak = max(self.peak, self.inside)

    def __exit__(self, *error):
        self.inside -= 1


class Order:
    """Checks that each key's numbers finish in order, and that no two of a key overlap."""

    def __init__(self):
        self.finished = defaultdict(list)
        self.overlaps = 0
        self._running = set()

    @contextmanager
    def running(self, key, number):
        self.overlaps += key in self._running
        self._running.add(key)
        try:
            yield
            self.finished[key].append(number)
        finally:
            self._running.discard(key)

    def check(self, count):
        assert not self.overlaps
        assert sum(map(len, self.finished.values())) == count
        for numbers in self.finished.values():
            assert numbers == sorted(set(numbers))
