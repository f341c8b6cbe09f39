"""A modelled dependency. It runs on any event loop, real or virtual."""

import asyncio
import math
from collections import deque
from contextlib import suppress
from random import Random
from statistics import median

from tidegate.outcomes import Overloaded
from tidegate.simulation.scenario import Model

_REFUSAL = 0.002
"""Seconds that a 429 takes, besides the network."""
_QUOTA_BURST = 0.25
"""Seconds of a quota that may be saved up."""


class ServiceError(Exception):
    """The modelled dependency failed a call."""


class Service:
    def __init__(self, model: Model, random: Random) -> None:
        self.model = model
        self.latencies: list[float] = []
        """Of our calls that it finished, also those that we had given up on."""
        self._random = random
        self._loop = asyncio.get_running_loop()
        self._busy = 0
        self._queue: deque[tuple[float, asyncio.Future[None] | None]] = deque()
        self._tokens, self._tokens_at = 0.0, -math.inf

    async def call(self) -> None:
        if not self._admits():
            await asyncio.sleep(self.model.network + _REFUSAL)
            raise Overloaded
        done = self._loop.create_future()
        self._arrive(done)
        await done
        if self.model.network:
            await asyncio.sleep(self.model.network)
        if self.model.errors and self._random.random() < self.model.errors:
            raise ServiceError

    def advance(self, model: Model, seconds: float) -> None:
        """Behaves as `model` from now on, and expects the outside calls of the next `seconds`."""
        self.model = model
        for delay in arrivals(self._random, model.outside, seconds):
            self._loop.call_later(delay, self._arrive, None)
        self._serve()

    def _admits(self) -> bool:
        if self.model.quota is not None:
            now, quota = self._loop.time(), self.model.quota
            self._tokens = min(self._tokens + (now - self._tokens_at) * quota, 1 + _QUOTA_BURST * quota)
            self._tokens_at = now
            if self._tokens < 1:
                return False
            self._tokens -= 1
        return not self._full()

    def _full(self) -> bool:
        room = self.model.queue
        return room is not None and self._busy + len(self._queue) >= self.model.workers + room

    def _arrive(self, done: asyncio.Future[None] | None) -> None:
        if done or not self._full():
            self._queue.append((self._loop.time(), done))
            self._serve()

    def _serve(self, free_since: float | None = None) -> None:
        """A worker goes on from the moment it was due to be free, so a late timer costs no capacity."""
        model = self.model
        while self._queue and self._busy < model.workers:
            self._busy += 1
            call = self._queue.popleft()
            crowd = max(self._busy + len(self._queue) - model.workers, 0) / model.workers
            seconds = service_time(model, self._random) * (1 + model.thrash * crowd)
            due = max(call[0], free_since or self._loop.time()) + seconds
            self._loop.call_at(due, self._finish, due, *call)

    def _finish(self, due: float, arrived: float, done: asyncio.Future[None] | None) -> None:
        self._busy -= 1
        if done is not None:
            self.latencies.append(self._loop.time() - arrived + self.model.network)
            with suppress(asyncio.InvalidStateError):  # Its caller timed out.
                done.set_result(None)
        self._serve(due)


def service_time(model: Model, random: Random) -> float:
    """Log-normal, as measured service times tend to be."""
    variance = math.log1p(model.spread**2)
    seconds = model.service * random.lognormvariate(-variance / 2, math.sqrt(variance))
    return seconds * model.dear_factor if model.dear_share and random.random() < model.dear_share else seconds


def unloaded_median(model: Model) -> float:
    random = Random(0)
    return median(service_time(model, random) for _ in range(4001)) + model.network


def arrivals(random: Random, rate: float, seconds: float) -> list[float]:
    """The moments of a Poisson stream."""
    moments, moment = [], 0.0
    while rate and (moment := moment + random.expovariate(rate)) < seconds:
        moments.append(moment)
    return moments
