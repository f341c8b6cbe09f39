"""The trial that busy replicas run together: a step up, and a step down.

One replica's limit moves latency too little to tell anything, and it sees too few of the calls. So they take
each step at the same time, and add up their limits and their goodputs.
"""

import math
from typing import NamedTuple

from tidegate.dependencies.aim import TARGET
from tidegate.dependencies.baseline import DOUBLE, Baseline
from tidegate.dependencies.curve import Point
from tidegate.dependencies.gauge import Gauge, Ticks
from tidegate.dependencies.replicas import Replicas, pooled
from tidegate.dependencies.rounds import PATIENCE
from tidegate.dependencies.window import BRIEF, Window

_STEP = 1.2
"""Either way. From a latency of 1.4x, that is a short queue and one well under 2x."""
_APART = 1.1
"""The least between the two sums of limits. A floor of one permit, or `max_concurrency`, can leave less."""
_PRECISE = 0.03
"""A standard error of the replicas' goodput: a fifth of what mild thrashing costs between the two steps."""


class Step(NamedTuple):
    point: Point
    """Of all the replicas together."""
    over: float
    """Their latency over the baseline, as a logarithm."""
    error: float


class Steps(NamedTuple):
    up: Step
    down: Step

    @property
    def apart(self) -> float:
        return math.log(self.up.point.limit / self.down.point.limit)

    @property
    def unmoved(self) -> bool:
        """Whether latency failed to follow the limit, as it would have to in a queue."""
        return self.up.over - self.down.over + math.hypot(self.up.error, self.down.error) < self.apart / 2


class JointTrial:
    def __init__(self, gauge: Gauge, base: Baseline, replicas: Replicas) -> None:
        self._gauge = gauge
        self._base = base
        self._replicas = replicas
        self._rounds = replicas.trials
        self._longest = gauge.longest

    def run(self, usual: float, most: int) -> Ticks[Steps | None]:
        """Odd rounds go up, and even ones down. Returns nothing unless every replica measured both."""
        rounds, up, down = self._rounds, None, None
        rounds.join()
        if rounds.cut % 2:
            up = yield from self._step(min(usual * _STEP, most))
            rounds.join()
            # With no queue even there, the limits have some way to grow yet.
            if up and up.over > TARGET / 2:
                down = yield from self._step(usual / _STEP)
        rounds.finish()
        return Steps(up, down) if up and down and up.point.limit > _APART * down.point.limit else None

    def _step(self, limit: float) -> Ticks[Step | None]:
        gauge, rounds, replicas = self._gauge, self._rounds, self._replicas
        gauge.set(replicas.whole(limit))
        yield from self._wait_for("cut", PATIENCE)
        gauge.unsettle()
        window = yield from gauge.watch(self._enough, self._longest)
        if replicas.probes.calling or (point := Point.of(window)) is None:
            return None
        own = {"limit": point.limit, "goodput": point.goodput, "goodput_error": point.error}
        own |= {"score": self._base.over(window), "error": window.error}
        rounds.finish(own)
        yield from self._wait_for("measured", PATIENCE + 2 * window.seconds)
        reports = [own, *rounds.others(*own)]
        if len(reports) <= len(replicas) or replicas.probes.calling:
            return None
        rate = sum(math.exp(one["goodput"]) for one in reports)
        error = math.hypot(*(math.exp(one["goodput"]) * one["goodput_error"] for one in reports)) / rate
        total = Point(round(sum(one["limit"] for one in reports)), math.log(rate), error, point.turns)
        return Step(total, *pooled([(one["score"], one["error"]) for one in reports]))

    def _wait_for(self, step: str, seconds: float) -> Ticks[None]:
        """A probe goes before a trial."""
        return self._gauge.wait(seconds, lambda: self._rounds.all_have(step) or self._replicas.probes.calling)

    def _enough(self, window: Window) -> bool:
        base, replicas = self._base, self._replicas
        if replicas.probes.calling or base.lossy(window) or base.over(window) > DOUBLE + 2 * window.error:
            return True
        precise = window.goodput_error < _PRECISE * math.sqrt(len(replicas) + 1)
        return (precise and window.ample and window.seconds >= BRIEF) or window.seconds > self._longest
