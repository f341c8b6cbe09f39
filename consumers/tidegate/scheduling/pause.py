"""One tenant's wait after it was pushed back, and its return."""

from tidegate.dependencies.calls import TICK

_RETURN = 10 * TICK
"""Its starts double each tick for this long. All at once, a backlog would be refused again in one burst."""
_FIRST_SHARE = 8
"""It begins with this part of what it started on its last return, so that a large quota is soon in use."""


class Pause:
    def __init__(self) -> None:
        self.until = 0.0
        self._first = 1
        self._started = 0

    def begin(self, now: float, seconds: float) -> None:
        if self._started:
            self._first, self._started = max(self._started // _FIRST_SHARE, 1), 0
        self.until = now + seconds

    def is_over(self, now: float) -> bool:
        return now >= self.until + _RETURN

    def admits(self, now: float) -> bool:
        ticks = min(now - self.until, _RETURN) // TICK
        return ticks >= 0 and self._started < self._first * 2**ticks

    def start(self) -> None:
        self._started += 1
