"""Keeps a dependency's calls at their limit, where handlers hold its permit for a while before they call.

Counting those permits as calls would leave the dependency idle, and a new limit would show only after
that while. So there are extra permits for handlers on their way, and a `call()` block waits at the door
if more of them arrive at once than the dependency bears.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from tidegate.dependencies.calls import Calls
from tidegate.dependencies.line import Line

PATIENCE = 10.0
"""Seconds at the door. Those who wait hold permits, so behind calls that hang they would stop all work."""
_SPARE = 1.5
"""Permits beyond the mean number on their way, over its root: chance leaves the door idle 3% of the time."""
_MEMORY = 30
"""The fewest calls that the time on the way is averaged over."""
_BUSY = 0.8
"""Share of the limit in use at which it counts as reached, though nobody waits at the door."""


class Door:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.inside = 0
        """`call()` blocks that are running."""
        self.whole_calls: dict[object, Callable[[], int]] = {}
        """How many calls each handler has running, for those that count whole as the call."""
        self._line = Line()
        self._crowded = False
        self._away = self._away_before = self._calling = 0.0

    @property
    def ahead(self) -> int:
        """Permits for handlers on their way."""
        mean = self.limit * self._away_before / self._calling if self._calling else 0
        return round(mean + _SPARE * math.sqrt(mean)) if mean >= 0.5 else 0

    async def enter(self, rank: int, patience: float) -> None:
        """It goes in all the same once `patience` has run out, since it has a permit."""
        if not (self.inside >= self.limit and patience > 0 and await self._wait(rank, patience)):
            self.inside += 1

    def leave(self) -> None:
        self.inside -= 1
        self._line.serve(self._take)

    def away(self, seconds: float) -> None:
        """A permit was held this long outside a call."""
        self._away += seconds

    def seen_inside(self, calls: Calls) -> Calls:
        """A tick's calls without the permits of handlers on their way. Call it once a tick."""
        if calls.latencies:
            kept = 1 / (1 + len(calls.latencies) / max(self.limit, _MEMORY))
            self._away_before, self._away = kept * self._away_before + self._away, 0
            self._calling = kept * self._calling + sum(calls.latencies)
        self._line.tidy()
        crowded, self._crowded = self._crowded, bool(self._line.waiters)
        if not (self.ahead or crowded):
            return calls
        running = self.inside + sum(count() for count in self.whole_calls.values())
        busy = calls.saturated and running >= _BUSY * self.limit
        return replace(calls, in_flight=running, saturated=crowded or busy)

    def set(self, limit: int) -> None:
        self.limit = limit
        self._line.serve(self._take)

    async def _wait(self, rank: int, patience: float) -> bool:
        self._crowded = True
        return await self._line.wait(rank, patience, self.leave)

    def _take(self, rank: int) -> bool:
        room = self.inside < self.limit
        self.inside += room
        return room
