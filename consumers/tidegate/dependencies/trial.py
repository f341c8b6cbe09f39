"""The experiment that tries the limits on either side, to fill in the curve and to look for room."""

import math

from tidegate.dependencies.aim import TARGET
from tidegate.dependencies.baseline import NO_QUEUE, Baseline
from tidegate.dependencies.gauge import Gauge, Ticks
from tidegate.dependencies.window import Window

EVERY = 5.0
_COST = 0.01
"""The share of goodput that trials may cost."""
_LONGEST_REST = 6
"""In a trial's steps: about 10 s, or 20 calls' time, which is how soon new capacity is to be found."""
_DOWN = 1.2
_UP = 1.15
_FAR = 1.3
"""The longest step, and how far up there must be no queue for the capacity to have grown."""
_GONE = 0.15
"""A fall in latency, under a higher limit, that is no accident."""
_PRECISE = 0.02
"""A standard error of goodput as small as its drift."""
_SETTLING = 2
"""In calls' time. A queue that slows its own service takes more than one to fill, or to empty."""


class Trial:
    def __init__(self, gauge: Gauge, base: Baseline, usual: Window, maximum: int) -> None:
        self._gauge = gauge
        self._base = base
        self._usual = usual
        self._maximum = maximum
        self._longest = gauge.longest
        self._seen: list[Window] = []

    @property
    def rest(self) -> float:
        """Seconds until the next trial."""
        best = max(window.goodput for window in self._seen)
        lost = sum(window.seconds * (1 - math.exp(window.goodput - best)) for window in self._seen)
        return max(
            EVERY,
            sum(window.seconds for window in self._seen),
            min(lost / _COST, _LONGEST_REST * self._longest),
        )

    def finds_room(self) -> Ticks[bool]:
        """Whether there is no queue after all: the capacity has grown, or the baseline was too low."""
        limit, step = self._usual.limit, _UP
        first = yield from self._measure(max(min(round(limit / _DOWN), limit - 1), 1))
        if self._upset(first):
            return False
        while True:
            limit = min(max(round(limit * step), limit + 1), self._maximum)
            higher = yield from self._measure(limit)
            followed = higher.score - first.score >= math.log(limit / first.limit) / 2
            if followed or not self._usable(higher):
                return False
            if self._shows_room(first, higher):
                return True
            if limit >= min(self._maximum, 2 * self._usual.limit):
                return False
            step = min(step**1.6, _FAR)  # The third step up passes `_FAR`.

    def _shows_room(self, first: Window, higher: Window) -> bool:
        far = self._idle(higher) and higher.limit >= _FAR * self._usual.limit
        gone = self._base.over(higher) < min(TARGET / 2, self._base.over(first) - _GONE)
        return far or gone or any(self._base.confirm(one, higher) for one in reversed([first, *self._seen]))

    def _idle(self, window: Window) -> bool:
        return self._base.over(window) < min(
            TARGET / 2, NO_QUEUE + 2 * math.hypot(self._base.error, window.error)
        )

    def _usable(self, window: Window) -> bool:
        return window.saturated and not self._base.lossy(window)

    def _upset(self, window: Window) -> bool:
        """Whether the dependency or the demand has changed, so that there is nothing to compare."""
        return abs(self._excess(window)) > 0.25 + 2 * window.error or not self._usable(window)

    def _excess(self, window: Window) -> float:
        expected = self._base.over(self._usual) + math.log(window.limit / self._usual.limit)
        return self._base.over(window) - max(expected, 0)

    def _measure(self, limit: int) -> Ticks[Window]:
        def enough(window: Window) -> bool:
            if not window.ample:
                # A queue takes time to fill, so only too much of one can show this early.
                return self._upset(window) and self._excess(window) > 0
            if limit > self._usual.limit and self._base.over(window) + window.error < NO_QUEUE:
                return True  # No queue, so nothing to learn but that there is room.
            return self._upset(window) or window.goodput_error < _PRECISE or window.seconds > self._longest

        self._gauge.set(limit)
        self._gauge.unsettle(_SETTLING * self._gauge.span)
        self._seen.append((yield from self._gauge.watch(enough, self._longest)))
        return self._seen[-1]
