"""Notices that calls have all but stopped ending. Latency shows that only when they do end, or time out."""

from tidegate.dependencies.calls import TICK, Calls
from tidegate.dependencies.window import BRIEF, Window

_SLOWER = 3
"""Times the usual latency. Doubling the limit costs 2, and smaller changes show soon enough in latency."""
_IN_STEP = 0.7
"""Calls that all begin and end together make a third of themselves overdue. This is twice that."""
_FEW = 4


class Jam:
    """Counts the calls that are overdue: those that would have ended even at a third of the usual pace."""

    def __init__(self, usual: Window, now: float) -> None:
        self.usual = usual
        self._began = now
        self._overdue = 0.0
        self._ticks = self._succeeded = self._passed = 0

    def add(self, calls: Calls) -> None:
        self._ticks += 1
        self._succeeded += len(calls.latencies)
        self._overdue += calls.in_flight * TICK / self.usual.turnover / _SLOWER - calls.ended
        if self._overdue > 0:
            self._passed += self.passing(calls, (self._ticks - 1) * TICK)
        # New calls that pass the old ones stand in no queue: some calls hang, and a cut would not help.
        if self._passed >= max(_FEW, self._succeeded / 2) or not calls.in_flight:
            self._overdue = 0

    def passing(self, calls: Calls, seconds: float) -> int:
        """How many of these began within the last `seconds`, and succeeded at about the usual speed."""
        quick = min(2 * self.usual.mean, seconds)
        return sum(latency < quick for latency in calls.latencies)

    def is_over(self, latest: Window | None) -> bool:
        """Whether nothing is overdue, or a whole window has shown the new pace in its latency."""
        return self._overdue <= 0 or bool(latest and latest.opened >= self._began and latest.flowing)

    @property
    def rate(self) -> float:
        """Successes a second since it began."""
        return self._succeeded / (self._ticks * TICK)

    def is_certain(self, calls: Calls) -> bool:
        # Where calls are uneven, a few dear ones may hold every permit for a while.
        chance = _IN_STEP * calls.in_flight + _SLOWER * self.usual.uneven**2
        return calls.saturated and self._ticks * TICK >= BRIEF and self._overdue > chance
