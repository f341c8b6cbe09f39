"""The experiment that moves the latency target: try the next limit down or up, and compare goodput.

Some dependencies thrash, and give most just before a queue forms. Others fill up gradually, and give
their last tenth only to a longer queue.
"""

import math

from tidegate.dependencies.baseline import Baseline
from tidegate.dependencies.gauge import Gauge, Ticks
from tidegate.dependencies.window import LONG, Window

TARGET = math.log(1.4)
"""Over the baseline: midway, as a ratio, between no queue (1x) and the most that we allow (2x)."""
_LOWEST = math.log(1.06)
"""Any closer to the baseline, and its drift would pass for a queue."""
_HIGHEST = math.log(1.65)
"""Leaves a fifth for noise under 2x."""
_EVERY = 5.0
_COST = 0.02
"""The share of goodput that trials may cost."""
_STEP = 1.15
_GONE = 0.15
"""A fall in latency, under a higher limit, that is no accident."""
_GAIN = 0.04
"""The least gain in goodput that is worth a step away from `TARGET`."""
_LIKELY = 0.5
"""The share of the usual evidence that will do for a step that was proven once, or gets a second look."""
_PRECISE = 0.015
"""A standard error of goodput at which `_GAIN` between two windows is two standard errors."""


class Trial:
    def __init__(self, gauge: Gauge, base: Baseline, target: float, maximum: int) -> None:
        self._gauge = gauge
        self._base = base
        self._target = target
        self._maximum = maximum
        self._usual = gauge.limit
        self._longest = max(LONG, 4 * gauge.span)
        self._seen: list[Window] = []

    @property
    def rest(self) -> float:
        """Seconds until the next trial."""
        best = max(window.goodput for window in self._seen)
        lost = sum(window.seconds * (1 - math.exp(window.goodput - best)) for window in self._seen)
        return max(_EVERY, sum(window.seconds for window in self._seen), lost / _COST)

    def run(self) -> Ticks[tuple[int, float] | None]:
        """Returns a better limit, if there is one, and the target that goes with it."""
        first = yield from self._measure(self._usual)
        if self._upset(first):
            return None
        best, lower = yield from self._walk_down(first)
        while first.limit <= best.limit < self._maximum and not self._upset(self._seen[-1]):
            higher = yield from self._step_up(best, _STEP)
            if (yield from self._has_room(best, higher)):
                return self._gauge.limit, TARGET
            if self._better(higher, best):
                best = higher
            elif best is first and lower.goodput > first.goodput and _gains(lower, higher):
                best, first = lower, higher  # Each step's gain was within chance, but not that of both.
            else:
                break
        doubted = best.limit < first.limit and not self._homeward(best, first)
        if best is first or (doubted and not (yield from self._is_worse(first, best))):
            return None
        # A target must stand clear of the baseline's error, and of what one permit changes.
        least = min(max(_LOWEST, 2 * self._base.error, 1 / (best.limit + 1)), TARGET)
        return best.limit, min(max(self._base.over(best), least), _HIGHEST)

    def _walk_down(self, best: Window) -> Ticks[tuple[Window, Window]]:
        """Returns the calls at the best limit, and those at the lowest that was tried."""
        lower = best
        while (limit := math.floor(best.limit / _STEP)) and self._expected(best, limit) > -_LOWEST:
            lower = yield from self._measure(limit)
            if not self._better(lower, best):
                break
            best = lower
        return best, lower

    def _is_worse(self, first: Window, best: Window) -> Ticks[bool]:
        """A second look. Stalls and others' traffic move goodput by more than its calls' spread shows."""
        again = yield from self._measure(first.limit)
        lead = best.goodput - max(first.goodput, again.goodput)
        return _gains(best, again) and lead > 2 * abs(first.goodput - again.goodput)

    def _has_room(self, first: Window, higher: Window) -> Ticks[bool]:
        """Whether there is no queue after all: the capacity has grown, or the baseline was too low."""
        base = self._base
        while self._usable(higher) and higher.score - first.score < math.log(higher.limit / first.limit) / 2:
            if base.over(higher) < min(TARGET / 2, base.over(first) - _GONE) or base.confirm(first, higher):
                return True
            if higher.limit >= min(self._maximum, 2 * first.limit):
                break
            higher = yield from self._step_up(higher, _STEP**2)
        return False

    def _better(self, there: Window, here: Window) -> bool:
        too_long = there.limit > here.limit and self._expected(here, there.limit) > _HIGHEST
        if too_long or not self._usable(there):
            return False
        if self._homeward(there, here):
            return not _gains(here, there, _LIKELY)
        return _gains(there, here, _LIKELY if there.limit < here.limit else 1)

    def _homeward(self, there: Window, here: Window) -> bool:
        nearer = abs(self._expected(here, there.limit) - TARGET) < abs(self._base.over(here) - TARGET)
        return nearer and self._target != TARGET

    def _expected(self, window: Window, limit: int) -> float:
        """How far over the baseline latency would be at `limit`, if goodput stayed the same."""
        return self._base.over(window) + math.log(limit / window.limit)

    def _usable(self, window: Window) -> bool:
        return window.saturated and not self._base.lossy(window)

    def _upset(self, window: Window) -> bool:
        """Whether the dependency or the demand has changed, so that goodputs cannot be compared."""
        return abs(self._excess(window)) > 0.25 + 2 * window.error or not self._usable(window)

    def _excess(self, window: Window) -> float:
        return self._base.over(window) - max(self._target + math.log(window.limit / self._usual), 0)

    def _step_up(self, window: Window, step: float) -> Ticks[Window]:
        return self._measure(min(math.ceil(window.limit * step), self._maximum))

    def _measure(self, limit: int) -> Ticks[Window]:
        def enough(window: Window) -> bool:
            if not window.ample:
                # A queue takes time to fill, so only too much of one can show this early.
                return self._upset(window) and self._excess(window) > 0
            return self._upset(window) or window.goodput_error < _PRECISE or window.seconds > self._longest

        self._gauge.set(limit)
        self._seen.append((yield from self._gauge.watch(enough, self._longest)))
        return self._seen[-1]


def _gains(there: Window, here: Window, evidence: float = 1) -> bool:
    needed = max(_GAIN, 2 * math.hypot(here.goodput_error, there.goodput_error))
    return there.goodput - here.goodput >= evidence * needed
