"""Gives calls that hang permits of their own. Otherwise they may hold all there are until they time out."""

import math
from dataclasses import replace

from tidegate.dependencies.calls import TICK, Calls

_LEAST_SILENCE = 2.0
_SILENCE = 10
"""In calls' time."""
_FIRST_SILENCE = 60.0
"""Seconds, until it is known. Its quick calls end first, and soon leave every permit to any slow ones."""
_KNOWN = 100
"""Ticks with a success."""
_FADE = 0.5 ** (TICK / 300)
"""What is left of the slowest call after a tick: half in five minutes."""
_RARER = 1.5
"""Each wait for a scout over the silence so far, so that a dependency which has stopped gets few."""
_PROOF = 3
"""Calls that must pass the old ones. After a mere pause, some of those end as soon as the first."""


class Hung:
    """After a silence, a scout may start beyond the limit. If scouts succeed, the old calls hang."""

    def __init__(self) -> None:
        self.count = 0
        self.scouting = 0
        """The limit that leaves room for the scouts, or 0 if there are none."""
        self.mistaken = False
        """Whether one of them has just succeeded, so that they were only slow."""
        self._passed = self._known = 0
        self._slowest = 0.0
        self._heard_at = self._scout_at = self._old_before = -math.inf
        self._census = _Census(0)

    def watch(self, calls: Calls, now: float, span: float) -> bool:
        """Once a tick. Returns whether it has just found that calls hang."""
        self._scout(calls, now, span)
        self.mistaken = False
        if not (self.count or self.scouting):
            return False
        new = sum(start >= self._old_before for start in calls.starts)
        # When a call that failed had begun is not known, so it counts as an old one.
        old = calls.ended - new
        self.mistaken = bool(self.count) and new < len(calls.starts)
        self.count = 0 if self.mistaken else max(min(self.count - old, calls.in_flight), 0)
        self._census.add(calls)
        if now - self._census.began >= max(_LEAST_SILENCE, _SILENCE * span):
            self.count, self._census = min(self.count, self._census.idle(now)), _Census(now)
        self._passed += new
        if old:
            self.scouting = 0
        if found := bool(self.scouting and self._passed >= _PROOF):
            self.count, self.scouting, self._census = self.scouting - 1, 0, _Census(now)
        return found

    def without(self, calls: Calls) -> Calls:
        if not self.count:
            return calls
        timeouts = [start for start in calls.timeouts if start >= self._old_before]
        return replace(calls, in_flight=max(calls.in_flight - self.count, 0), timeouts=timeouts)

    def _scout(self, calls: Calls, now: float, span: float) -> None:
        self._known += bool(calls.latencies)
        self._slowest = max(self._slowest * _FADE, max(calls.latencies, default=0))
        if calls.ended or not (calls.saturated and calls.in_flight and span):
            least = _LEAST_SILENCE if self._known >= _KNOWN else _FIRST_SILENCE
            self._heard_at, self._scout_at = now, now + max(least, _SILENCE * span, 2 * self._slowest)
        elif now >= self._scout_at:
            self._scout_at = now + _RARER * (now - self._heard_at)
            self.scouting, self._passed, self._old_before = calls.in_flight + 1, 0, now


class _Census:
    """A call that is cancelled leaves no trace, except that its permit brings successes again."""

    def __init__(self, now: float) -> None:
        self.began = now
        self._most = 0
        self._served = 0.0

    def add(self, calls: Calls) -> None:
        self._most = max(self._most, calls.in_flight)
        for start, latency in zip(calls.starts, calls.latencies, strict=False):
            self._served += latency - min(max(self.began - start, 0), latency)

    def idle(self, now: float) -> int:
        """The most permits that can have brought no success since it began."""
        return max(math.ceil(self._most - self._served / (now - self.began)), 0)
