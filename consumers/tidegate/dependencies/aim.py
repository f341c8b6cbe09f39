"""Where on its curve to run a dependency."""

import math

from tidegate.dependencies.baseline import NEAR, Baseline
from tidegate.dependencies.curve import RUNG, Curve
from tidegate.dependencies.knee import Knee
from tidegate.dependencies.window import Window

TARGET = math.log(1.4)
"""Over the baseline: midway, as a ratio, between no queue (1x) and the most that we allow (2x)."""
_HIGHEST = math.log(1.65)
"""Leaves a fifth for noise under 2x."""
_WORTH_A_QUEUE = 0.2
"""A slope of the curve: 3% more goodput from `TARGET` to `_HIGHEST`."""
_LIKELY = 0.8
"""The chance of thrashing at which the queue is given up. With no evidence it is 0.41."""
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

    @property
    def target(self) -> float:
        """Latency over the baseline, as a logarithm."""
        return self.knee.target if self.knee else self._queue

    def reset(self) -> None:
        self._queue, self.knee = TARGET, None

    def doubt(self) -> None:
        """Goes back to a queue, to see whether the dependency still thrashes."""
        self.reset()
        self._curve.forget(kept=0)

    def review(self, base: Baseline, unloaded: Window) -> None:
        """Takes in a probe. Rare, dear calls can pass for thrashing, and then for a lasting queue."""
        if self.knee and self.knee.lost and base.over(unloaded) > 0 and unloaded.uneven > _UNEVEN:
            self.doubt()

    def begin_anew(self) -> None:
        """The dependency has changed. One that thrashed is likely to do so still."""
        self._queue = TARGET
        self._curve.forget()
        if self.knee:
            self.knee.resume(moved=True)

    def revise(self, base: Baseline, usual: Window) -> int | None:
        """Returns the limit at the knee, if the dependency has just been found to thrash."""
        limit = usual.limit
        limits = sorted({max(round(limit * math.exp(RUNG * step)), 1) for step in _STEPS} | {limit + 1})
        if (fit := self._curve.fit(limit, limits)) is None:
            return None
        best, top = max(limits, key=fit.goodputs.__getitem__), limits[-1]
        if fit.thrashes >= _LIKELY and best < top:
            self.knee = Knee(usual)
            return best
        if abs(base.over(usual) - self._queue) < NEAR:
            slope = (fit.goodputs[top] - fit.goodputs[limit]) / math.log(top / limit)
            self._queue = min(max(self._queue + _GAIN * (slope - _WORTH_A_QUEUE), TARGET), _HIGHEST)
        return None
