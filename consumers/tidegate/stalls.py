"""For adapters: tells when a broker keeps dropping a worker because its event loop stands still.

Such a worker is dropped before it can settle. If a message is the cause, it comes back and does so again,
for ever. Once the broker is asked to wait longer, it is finished like any other, and no message is blamed.
"""

import asyncio
import math

LONGEST_WAIT = 300
"""The most to ask for: a handler's default timeout. A worker that hangs for good must lose its messages."""

# Stalls that are further apart are separate accidents. A message goes round a hundred workers in less.
_MEMORY = 3600
_LOOKS_PER_STALL = 2


class Stalls:
    def __init__(self, shortest: float) -> None:
        """A stall counts if it lasts `shortest` seconds, and explains a drop for as long after its end."""
        self._loop = asyncio.get_running_loop()
        self._shortest = shortest
        self._looked_at = self._loop.time()
        self._length = 0.0
        self._ended_at = self._dropped_at = -math.inf
        """Of the latest stall, and of the latest drop if a stall caused it."""
        self._timer = self._loop.call_soon(self._look)

    def dropped(self) -> float:
        """Call it once for each drop. Returns the stall's length if one caused the last drop too, or else 0.

        So one freeze of the process changes nothing.
        """
        self._look()
        now, before = self._loop.time(), self._dropped_at
        stalled = now - self._ended_at < self._shortest
        self._dropped_at, self._ended_at = now if stalled else -math.inf, -math.inf
        return self._length if stalled and now - before <= _MEMORY else 0

    def close(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        now = self._loop.time()
        if now - self._looked_at > self._shortest:
            self._length, self._ended_at = now - self._looked_at, now
        self._looked_at = now
        self._timer.cancel()
        self._timer = self._loop.call_later(self._shortest / _LOOKS_PER_STALL, self._look)
