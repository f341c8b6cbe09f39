"""Drives a limit with no engine around it."""

import heapq
import math

from tidegate.dependencies.calls import TICK, Calls
from tidegate.dependencies.limit import AdaptiveLimit


class Caller:
    """Keeps up to `demand` calls running. `answer(in_flight)` gives a call's latency and its success."""

    def __init__(self, maximum=1000):
        self.adaptive = AdaptiveLimit(maximum)
        self.now = 0.0
        self.running = []

    def run(self, seconds, answer, demand=math.inf):
        limits = []
        for _ in range(round(seconds / TICK)):
            calls, until = Calls(saturated=demand > self.adaptive.limit), self.now + TICK
            while True:
                while len(self.running) < min(self.adaptive.limit, demand):
                    latency, succeeds = answer(len(self.running) + 1)
                    heapq.heappush(self.running, (self.now + latency, self.now, succeeds))
                if self.running[0][0] > until:
                    break
                self.now, started, succeeded = heapq.heappop(self.running)
                if succeeded:
                    calls.starts.append(started)
                    calls.latencies.append(self.now - started)
                else:
                    calls.failures += 1
            self.now, calls.in_flight = until, len(self.running)
            self.adaptive.update(calls, until)
            limits.append(self.adaptive.limit)
        return limits


def pool(workers, seconds=0.1):
    return lambda in_flight: (seconds * max(1, in_flight / workers), True)


def queue(caller, workers):
    """Returns the latency of a call that needs one of `workers` for some seconds."""
    free_at = [0.0] * workers

    def latency(seconds):
        ends = max(heapq.heappop(free_at), caller.now) + seconds
        heapq.heappush(free_at, ends)
        return ends - caller.now

    return latency


def mixed(caller, random, workers, share, slow, quick):
    latency = queue(caller, workers)
    return lambda _: (latency(random.uniform(0.4, 1.6) * (slow if random.random() < share else quick)), True)


def median(values):
    return sorted(values)[len(values) // 2]


def thrashing(workers):
    return lambda in_flight: (0.1 * max(1, in_flight / workers) ** 2, True)
