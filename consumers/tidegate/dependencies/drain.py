"""The experiment that follows a jam: start next to no calls until it has cleared, and then try a few."""

import math

from tidegate.dependencies.baseline import DOUBLE, Baseline
from tidegate.dependencies.calls import TICK, Calls
from tidegate.dependencies.gauge import Gauge, Ticks
from tidegate.dependencies.jam import Jam
from tidegate.dependencies.window import BRIEF, Window

_FEW = 4
"""Calls that tell a latency from one that is several times longer."""
_ROOMY = 12
"""A limit that can fall sixfold and still leave two permits, which bring calls to judge by twice as fast."""
_PATIENCE = 100
"""In usual latencies. Calls that hang hold their permits for much longer, and no wait would clear them."""
_SILENCE = 4
"""Times the mean gap between two ends. A queue that is served at random is this silent once in 50 gaps."""
_SCOUT = 3
"""In usual latencies: a scout that meets no queue is back well before the next."""
_RARER = 1.5
"""Each gap between scouts over the last. At a steady pace they may be all that it can serve."""


class Drain:
    def __init__(self, gauge: Gauge, base: Baseline, jam: Jam) -> None:
        self._gauge = gauge
        self._base = base
        self._jam = jam
        self._running = gauge.calls.in_flight
        self._began = gauge.now
        self._patience = _PATIENCE * max(jam.usual.span, TICK)
        self._deadline = gauge.now + self._patience
        self._first_end = math.inf
        self._second_quarter = 0.0
        """Seconds that the second quarter of the calls took to end."""
        self._succeeded = self._passed = 0
        self._timed_out = False

    def run(self) -> Ticks[Window | None]:
        """Returns the first calls afterwards; or nothing, if there turned out to be no queue."""
        gauge, most, jam = self._gauge, self._gauge.limit, self._jam
        least, scout_at, gap = 2 if most > _ROOMY else 1, gauge.now, _SCOUT * max(jam.usual.turnover, TICK)
        while True:
            limit = max(math.floor(jam.rate * self._base.seconds(jam.usual)), least)
            running = gauge.calls.in_flight
            if running <= limit or gauge.now >= self._deadline:
                break
            if gauge.now >= scout_at and not self._timed_out:
                scout_at, gap = gauge.now + gap, gap * _RARER
                limit = max(running + 1 - math.floor(jam.rate * TICK), limit)
            gauge.set(min(limit, most))
            yield
            if running > self._running / 2:
                jam.add(gauge.calls)  # Later it may have workers to spare, and the rate would only show that.
            self._add(gauge.calls)
            if self._passed >= 2 or self._resumed:
                return None
        return (yield from self._first_calls(limit, running if running > limit else 0, most))

    def _add(self, calls: Calls) -> None:
        now, usual = self._gauge.now, self._jam.usual
        self._timed_out |= bool(calls.timeouts)
        self._second_quarter += TICK * (self._running / 2 < calls.in_flight < self._running * 3 / 4)
        if self._timed_out:
            # It falls silent now, while it works for callers who have left.
            self._deadline = self._began + self._patience
        if not calls.latencies:
            return
        self._succeeded, self._first_end = self._succeeded + len(calls.latencies), min(self._first_end, now)
        if calls.in_flight > self._running / 8:
            self._passed += self._jam.passing(calls, now - self._began)
        if self._succeeded > self._running / 4 and not self._timed_out:
            # A queue is served steadily to its end. Calls that outlast a silence stand in none.
            gap = (now - self._first_end) / self._succeeded
            self._deadline = now + max(_SILENCE * gap, 2 * usual.turnover, BRIEF)

    @property
    def _resumed(self) -> bool:
        """Whether it had only paused, and has ended half of the calls at the usual pace."""
        half_gone = self._gauge.calls.in_flight <= self._running / 2 and self._succeeded > self._running / 3
        # Calls that time out end together too, but leave their work in its queue.
        quick = self._second_quarter <= self._jam.usual.turnover / 2 + TICK and not self._timed_out
        return half_gone and quick

    def _first_calls(self, limit: int, old: int, most: int) -> Ticks[Window]:
        """The `old` calls, which seem to hang, have permits besides `limit`. None is passed on."""
        gauge, drained = self._gauge, self._gauge.now - TICK
        gauge.set(min(limit + old, most))
        # The very first calls may stand behind the old ones, or behind work whose callers have left.
        deadline = gauge.now + (self._patience if self._timed_out or old else 0)
        while gauge.now < deadline and not any(at >= drained for at in gauge.calls.starts):
            yield
            old = max(old - sum(at < drained for at in gauge.calls.starts + gauge.calls.timeouts), 0)
            gauge.set(min(limit + old, most))
        gauge.unsettle(0)
        return (yield from gauge.watch(self._tells, self._patience))

    def _tells(self, window: Window) -> bool:
        """Whether these calls show if latency is back under twice the baseline."""
        clear = abs(self._base.over(window) - DOUBLE) > 2 * window.error
        return clear or (window.ample and window.samples >= _FEW) or window.hopeless
