"""Gives calls that hang permits of their own. Otherwise they may hold all there are until they time out."""

import math
from dataclasses import replace

from tidegate.dependencies.calls import Calls

_LEAST_SILENCE = 2.0
_SILENCE = 10
"""In calls' time."""
_RARER = 1.5
"""Each wait for a scout over the silence so far, so that a dependency which has stopped gets few."""
_PROOF = 3
"""Calls that must pass the old ones. After a mere pause, some of those end as soon as the first."""
_KEPT = 300.0
"""Seconds: a handler's default timeout. A call that is cancelled leaves no trace, so the count must lapse."""


class Hung:
    """After a silence, a scout may start beyond the limit. If scouts succeed, the old calls hang."""

    def __init__(self) -> None:
        self.count = 0
        self.scouting = 0
        """The limit that leaves room for the scouts, or 0 if there are none."""
        self._passed = 0
        self._heard_at = self._scout_at = self._old_before = -math.inf

    def watch(self, calls: Calls, now: float, span: float) -> bool:
        """Once a tick. Returns whether it has just found that calls hang."""
        if calls.ended or not (calls.saturated and calls.in_flight and span):
            self._heard_at, self._scout_at = now, now + max(_LEAST_SILENCE, _SILENCE * span)
        elif now >= self._scout_at:
            self._scout_at = now + _RARER * (now - self._heard_at)
            self.scouting, self._passed, self._old_before = calls.in_flight + 1, 0, now
        if not (self.count or self.scouting):
            return False
        new = sum(start >= self._old_before for start in calls.starts)
        # When a call that failed had begun is not known, so it counts as an old one.
        old = calls.ended - new
        self.count = max(min(self.count - old, calls.in_flight), 0) if now < self._old_before + _KEPT else 0
        self._passed += new
        if old:
            self.scouting = 0
        if found := bool(self.scouting and self._passed >= _PROOF):
            self.count, self.scouting = self.scouting - 1, 0
        return found

    def without(self, calls: Calls) -> Calls:
        if not self.count:
            return calls
        timeouts = [start for start in calls.timeouts if start >= self._old_before]
        return replace(calls, in_flight=max(calls.in_flight - self.count, 0), timeouts=timeouts)
