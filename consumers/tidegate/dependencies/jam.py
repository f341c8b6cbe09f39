"""Notices that calls have all but stopped ending, and makes way for the few that still do.

Latency shows a jam only when the calls in it end, which may be at their timeout.
"""

import math

from tidegate.dependencies.baseline import Baseline
from tidegate.dependencies.calls import TICK, Calls
from tidegate.dependencies.gauge import Gauge, Ticks
from tidegate.dependencies.window import Window

_SLOWER = 3
"""Times the usual latency. Doubling the limit costs 2, and smaller changes show soon enough in latency."""
_LEAST_TICKS = 5
"""Most pauses, such as a collection of garbage, are over sooner."""
_FEW = 4
"""Calls that tell a latency from one that is several times longer."""
_ROOMY = 12
"""A limit that can fall sixfold and still leave two permits, which bring calls to judge by twice as fast."""
_PATIENCE = 100
"""In usual latencies. Calls that hang hold their permits for much longer, and no wait would clear them."""


class Jam:
    """Counts the calls that are overdue: those that would have ended even at a third of the usual pace."""

    def __init__(self, usual: Window) -> None:
        self.usual = usual
        self.overdue = 0.0
        self._ticks = self._succeeded = self._quick = 0
        self._timed_out = False

    def formed(self, calls: Calls) -> bool:
        self._count(calls)
        self.overdue += calls.in_flight * TICK / self.usual.turnover / _SLOWER - calls.ended
        if self.overdue > 0 and self._ticks > 1:
            # New calls that pass the old ones stand in no queue: some calls hang, and a cut would not help.
            quick = min(2 * self.usual.mean, (self._ticks - 1) * TICK)
            self._quick += sum(latency < quick for latency in calls.latencies)
            if self._quick >= max(_FEW, self._succeeded / 2):
                self.overdue = 0
        # Calls that began together may end together, and a few dear ones may hold every permit.
        chance = 0.7 * calls.in_flight + 3 * self.usual.uneven**2
        return calls.saturated and self._ticks >= _LEAST_TICKS and self.overdue > chance

    @property
    def rate(self) -> float:
        """Successes a second since it began."""
        return self._succeeded / (self._ticks * TICK)

    def drain(self, gauge: Gauge, base: Baseline) -> Ticks[Window | None]:
        """Lowers the limit to what the dependency still serves at once, and waits for the rest to end.

        Returns the first calls after that; or nothing, if it only paused and went on at the usual pace.
        """
        before, running, middle_half = self._succeeded, gauge.calls.in_flight, 0.0
        least, most = 2 if gauge.limit > _ROOMY else 1, gauge.limit
        patience = _PATIENCE * max(self.usual.span, TICK)
        deadline = gauge.now + patience
        while gauge.now < deadline:
            gauge.set(min(max(math.floor(self.rate * base.seconds), least), most))
            if gauge.calls.in_flight <= gauge.limit:
                break
            yield
            self._count(gauge.calls)
            middle_half += TICK * (running / 4 < gauge.calls.in_flight < running * 3 / 4)
        if middle_half <= self.usual.turnover and self._succeeded - before > running / 2:
            return None
        if self._timed_out:
            # The very first calls may stand behind work whose callers have left.
            drained = gauge.now - TICK
            yield from gauge.wait(patience, lambda: any(start >= drained for start in gauge.calls.starts))
        gauge.unsettle(0)
        return (yield from gauge.watch(lambda window: _tells(base, window), patience))

    def _count(self, calls: Calls) -> None:
        self._ticks += 1
        self._succeeded += len(calls.latencies)
        self._timed_out |= bool(calls.timeouts)


def _tells(base: Baseline, window: Window) -> bool:
    """Whether these calls show if latency is back under twice the baseline."""
    clear = abs(base.over(window) - math.log(2)) > 2 * window.error
    return clear or (window.ample and window.samples >= _FEW) or window.hopeless
