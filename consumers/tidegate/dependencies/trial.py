"""The experiment that moves the latency target: try the next limit down or up, and compare goodput.

Some dependencies thrash, and give most just before a queue forms. Others fill up gradually, and give
their last tenth only to a longer queue.
"""

import math

from tidegate.dependencies.baseline import Baseline
from tidegate.dependencies.gauge import Gauge, Ticks
from tidegate.dependencies.window import Window

TARGET = math.log(1.4)
"""Over the baseline: midway, as a ratio, between no queue (1x) and the most that we allow (2x)."""
_LOWEST = math.log(1.06)
"""Any closer to the baseline, and its error would pass for a queue."""
_HIGHEST = math.log(1.65)
"""Leaves a fifth for noise under 2x."""
_STEP = 1.15
_GAIN = 0.04
"""The least gain in goodput that is worth a step away from `TARGET`."""
_PRECISE = 0.015
"""A standard error of goodput at which `_GAIN` between two windows is two standard errors."""


def try_neighbours(gauge: Gauge, base: Baseline, target: float, maximum: int) -> Ticks[Window | None]:
    """Walks the limit down, or else up, while goodput grows. Returns the calls at a better limit."""
    longest = max(1.5, 8 * gauge.span)

    def upset(window: Window) -> bool:
        moved = abs(base.over(window) - target) > 0.25 + 2 * window.error
        return moved or base.lossy(window) or not window.saturated

    def enough(window: Window) -> bool:
        return window.goodput_error < _PRECISE or window.seconds > longest or upset(window)

    first = here = yield from gauge.watch(enough, longest)
    for step in (1 / _STEP, _STEP):
        while not upset(first):
            limit = math.ceil(here.limit * step) if step > 1 else math.floor(here.limit * step)
            if not 1 <= limit <= maximum:
                break
            expected = base.over(here) + math.log(limit / here.limit)
            if expected > _HIGHEST if step > 1 else base.over(here) < _LOWEST:
                break
            gauge.set(limit)
            there = yield from gauge.watch(enough, longest)
            if step > 1 and base.over(there) < TARGET / 2 <= target:
                return None  # The queue has gone, and ordinary growth finds the new capacity much sooner.
            homeward = abs(expected - TARGET) < abs(base.over(here) - TARGET) and target != TARGET
            chance = 2 * math.hypot(here.goodput_error, there.goodput_error)
            needed = 0 if homeward else max(_GAIN, chance)
            if there.goodput - here.goodput < needed or base.lossy(there) or not there.saturated:
                break
            here = there
        if here is not first:
            return here
    return None


def target_at(base: Baseline, window: Window) -> float:
    """The target that keeps the limit where it was for these calls."""
    return min(max(base.over(window), _LOWEST), _HIGHEST)
