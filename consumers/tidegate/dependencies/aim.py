"""Where on its curve to run a dependency."""

import math
from collections.abc import Sequence

from tidegate.dependencies.baseline import NEAR, NO_QUEUE, Baseline
from tidegate.dependencies.curve import RUNG, Curve
from tidegate.dependencies.window import Window

TARGET = math.log(1.4)
"""Over the baseline: midway, as a ratio, between no queue (1x) and the most that we allow (2x)."""
_HIGHEST = math.log(1.65)
"""Leaves a fifth for noise under 2x."""
_WORTH_A_QUEUE = 0.2
"""A slope of the curve: 3% more goodput from `TARGET` to `_HIGHEST`."""
_LEANING = 0.05
"""A slope that favours higher limits where the curve is level: a short queue shows when capacity grows."""
_LIKELY, _UNLIKELY = 0.8, 0.3
"""Chances of thrashing at which a cap is set, and lifted."""
_STEPS = range(-10, 5)
"""Rungs around the limit to choose from: down past a queue of 1.4x, and up as far as a trial's first step."""
_GAIN = 0.2
"""A curve that rises in full, where the limit is far too low, takes the target to `_HIGHEST` in one step."""


class Aim:
    """A latency, and a cap on the limit of a dependency that thrashes.

    A lower target would not do for that: so near the baseline, its error would pass for a queue.
    """

    def __init__(self, curve: Curve) -> None:
        self._curve = curve
        self.target = TARGET
        """Latency over the baseline, as a logarithm."""
        self.cap = math.inf

    def reset(self) -> None:
        self.target, self.cap = TARGET, math.inf

    def begin_anew(self) -> None:
        """The dependency has changed."""
        self.reset()
        self._curve.forget()

    @property
    def capped(self) -> bool:
        return self.cap < math.inf

    def revise(self, base: Baseline, usual: Window, tried: Sequence[Window]) -> None:
        """A cap rises only toward limits that have just been `tried`, and falls only for a queue."""
        limit, over = usual.limit, base.over(usual)
        limits = sorted({max(round(limit * math.exp(RUNG * step)), 1) for step in _STEPS} | {limit + 1})
        if (fit := self._curve.fit(limit, limits)) is None:
            return
        best, top = max(limits, key=lambda one: fit.goodputs[one] + _LEANING * math.log(one)), limits[-1]
        idle = (one.limit for one in tried if base.over(one) < NO_QUEUE and not base.lossy(one))
        if fit.thrashes < (_UNLIKELY if self.capped else _LIKELY):
            self.cap = math.inf
        elif not self.capped:
            self.cap = best if best < top else math.inf
        elif tried and (best := max([best, *idle])) > self.cap:
            self.cap = min(best, max(self.cap + 1, round(math.sqrt(self.cap * tried[-1].limit))))
        elif best < self.cap and (limit < self.cap or over > NO_QUEUE):
            self.cap = best
        if not self.capped and abs(over - self.target) < NEAR:
            slope = (fit.goodputs[top] - fit.goodputs[limit]) / math.log(top / limit)
            self.target = min(max(self.target + _GAIN * (slope - _WORTH_A_QUEUE), TARGET), _HIGHEST)
