"""One tenant's wait after it was pushed back, and its return."""

import math

from tidegate.dependencies.calls import TICK

_RETURN = 10 * TICK
"""Its starts double each tick for this long. All at once, a backlog would be refused again in one burst."""
_MORE = 1.5
"""It begins with this many times what was served on its last return. The same quota refuses a third."""


class Pause:
    """Counts messages, of which one call takes up to `batch`."""

    def __init__(self, batch: int) -> None:
        self.until = 0.0
        self._batch = batch
        self._served = math.inf
        """Only a return that is refused shows that there is a quota to keep to."""
        self._started = 0

    def begin(self, now: float, seconds: float, refused: int) -> None:
        if self._started:
            self._served, self._started = self._started, 0
        self._served -= refused
        self.until = max(self.until, now + seconds)

    def is_over(self, now: float) -> bool:
        return now >= self.until + _RETURN

    def admits(self, now: float) -> bool:
        ticks = min(now - self.until, _RETURN) // TICK
        return ticks >= 0 and self._started < max(_MORE * self._served, self._batch) * 2**ticks

    def start(self) -> None:
        self._started += 1
