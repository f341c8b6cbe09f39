"""Where on its curve to run a dependency."""

import math
from collections.abc import Sequence
from statistics import geometric_mean

from tidegate.dependencies.baseline import NEAR, Baseline
from tidegate.dependencies.curve import RUNG, Curve, Point
from tidegate.dependencies.knee import Knee
from tidegate.dependencies.window import Window

TARGET = math.log(1.4)
"""Over the baseline: midway, as a ratio, between no queue (1x) and the most that we allow (2x)."""
_HIGHEST = math.log(1.65)
"""Leaves a fifth for noise under 2x."""
_WORTH_A_QUEUE = 0.2
"""A slope of the curve: 3% more goodput from `TARGET` to `_HIGHEST`."""
_LIKELY = 0.95
"""The chance of thrashing at which the queue is given up. With no evidence it is 0.41.

It is high because the curve is fitted every second, and beside outside traffic a false knee costs a tenth.
"""
_UNEVEN = 1.8
"""A `Window.tail` from which on the baseline may be off by more than a knee's whole queue."""
_STEPS = range(-10, 5)
"""Rungs around the limit to choose from: down past a queue of 1.4x, and up as far as a trial's first step."""
_GAIN = 0.2
"""A curve that rises in full, where the limit is far too low, takes the target to `_HIGHEST` in one step."""


class Aim:
    """A short queue; or the knee, for a dependency that thrashes."""

    def __init__(self, curve: Curve) -> None:
        self._curve = curve
        self._queue = TARGET
        self.knee: Knee | None = None
        self.verdicts = 0
        """How often the replicas have found or doubted thrashing. It is odd while they believe in it."""
        self._joint = Curve()
        """Of all the replicas' limits together."""

    @property
    def target(self) -> float:
        """Latency over the baseline, as a logarithm."""
        return self.knee.target if self.knee else self._queue

    def reset(self) -> None:
        self._queue, self.knee = TARGET, None

    def regroup(self) -> None:
        """Others have come, or gone. One replica's curve says nothing of their sum, nor the other way."""
        self.reset()
        self._curve.forget(kept=0)

    def doubt(self) -> None:
        """Goes back to a queue, to see whether the dependency still thrashes."""
        self.verdicts += self.verdicts % 2
        self.regroup()
        self._joint.forget(kept=0)

    def review(self, base: Baseline, unloaded: Window) -> None:
        """Takes in a probe. Rare, dear calls can pass for thrashing, and then for a lasting queue."""
        if self.knee and self.knee.lost and base.over(unloaded) > 0 and unloaded.uneven > _UNEVEN:
            self.doubt()

    def begin_anew(self) -> None:
        """The dependency has changed. One that thrashed is likely to do so still."""
        self._queue = TARGET
        self._curve.forget()
        if self.knee:
            self.knee.moved()

    def revise(self, base: Baseline, usual: Window) -> int | None:
        """Returns the limit at the knee, if the dependency has just been found to thrash."""
        if best := self._fit(self._curve, usual.limit, base.over(usual)):
            self.knee = Knee(usual)
        return best

    def weigh(self, points: Sequence[Point], over: float) -> None:
        """Takes in a joint trial. The knee may have moved since the last one, but hardly the shape."""
        self._joint.forget()
        for point in points:
            self._joint.add(point)
        if self._fit(self._joint, round(geometric_mean(point.limit for point in points)), over):
            self.verdicts |= 1

    def agree(self, verdicts: Sequence[float], usual: Window) -> bool:
        """Takes on the replicas' latest verdict. Returns whether that has just brought it to the knee."""
        self.verdicts = int(max([self.verdicts, *verdicts]))
        if self.knee and not self.verdicts % 2:
            self.doubt()
        if found := bool(self.verdicts % 2 and not self.knee):
            self.knee = Knee(usual, len(verdicts) + 1)
        return found

    def _fit(self, curve: Curve, limit: int, over: float) -> int | None:
        """Returns the knee if the curve shows thrashing, and otherwise adjusts the queue to its slope."""
        limits = sorted({max(round(limit * math.exp(RUNG * step)), 1) for step in _STEPS} | {limit + 1})
        if (fit := curve.fit(limit, limits)) is None:
            return None
        best, top = max(limits, key=fit.goodputs.__getitem__), limits[-1]
        if fit.thrashes >= _LIKELY and best < top:
            return best
        if abs(over - self._queue) < NEAR:
            slope = (fit.goodputs[top] - fit.goodputs[limit]) / math.log(top / limit)
            self._queue = min(max(self._queue + _GAIN * (slope - _WORTH_A_QUEUE), TARGET), _HIGHEST)
        return None
