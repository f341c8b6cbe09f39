"""Tells one tenant that keeps losing calls from losses that are spread over many."""

import math
from typing import NamedTuple

_IN_A_ROW = 3
# Each tenant that begins or resumes losing calls adds one to the spread, and each success leaves this much
# of it. So it stays over `_WIDESPREAD` where about half of all calls are lost, whoever makes them.
_SPREAD_LEFT = 0.8
_WIDESPREAD = 2.0


class Streak(NamedTuple):
    length: int
    since: float
    """When its first call was overdue. Quicker ones may begin after it and still succeed before an outage."""
    last: float


class Losses:
    def __init__(self) -> None:
        self.streaks: dict[bytes | None, Streak] = {}
        self._spread = 0.0
        self._handled = 0

    def add(self, tenant: bytes, started: float, now: float, window: float, handled: int) -> Streak:
        """`window` is how long an outage takes to show, and `handled` counts all successes so far."""
        length, since, last = self.streaks.get(tenant, (0, min(started + window, now), -math.inf))
        self._spread = self._spread * _SPREAD_LEFT ** (handled - self._handled) + (now - last > window)
        self._handled = handled
        streak = self.streaks[tenant] = Streak(length + 1, since, now)
        return streak

    def stands_out(self, streak: Streak) -> bool:
        return streak.length >= _IN_A_ROW and self._spread < _WIDESPREAD
