"""Lengthens the heartbeat of a worker whose event loop keeps standing still for longer.

The broker drops such a worker before it can ack. If a message is the cause, it comes back and does so again,
for ever. With a longer heartbeat it is finished like any other, and no message has to be blamed.
"""

import asyncio
import logging
import math

log = logging.getLogger("tidegate.rabbitmq")

# A handler's default timeout. A worker that hangs for good must still lose its messages.
_LONGEST_HEARTBEAT = 300
# Stalls that are further apart are separate accidents. A message goes round a hundred workers in less.
_MEMORY = 3600
_LOOKS_PER_HEARTBEAT = 2


class Stalls:
    def __init__(self, heartbeat: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._heartbeat = heartbeat
        self._looked_at = self._loop.time()
        self._length = 0.0
        self._ended_at = self._dropped_at = -math.inf
        """Of the latest stall, and of the latest connection if a stall ended it."""
        self._timer = self._loop.call_soon(self._look)

    def next_heartbeat(self) -> int:
        """Call it once for each connection that is lost. One freeze of the process changes nothing."""
        self._look()
        now, before = self._loop.time(), self._dropped_at
        stalled = now - self._ended_at < self._heartbeat
        self._dropped_at, self._ended_at = now if stalled else -math.inf, -math.inf
        if not stalled or now - before > _MEMORY:
            return self._heartbeat
        longer = max(min(math.ceil(self._length), _LONGEST_HEARTBEAT), self._heartbeat)
        log.warning(
            "RabbitMQ dropped this worker again while its event loop stood still, for up to %.0f s, "
            "so messages are being repeated. Its next connection has a heartbeat of %d s. "
            "Blocking code belongs in a plain `def`",
            self._length,
            longer,
        )
        return longer

    def close(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        now = self._loop.time()
        if now - self._looked_at > self._heartbeat:
            self._length, self._ended_at = now - self._looked_at, now
        self._looked_at = now
        self._timer.cancel()
        self._timer = self._loop.call_later(self._heartbeat / _LOOKS_PER_HEARTBEAT, self._look)
