"""The two figures of a source that are not plain counters: its backlog on the broker, and its rate.

Both are worked out only when someone asks, so a worker that nobody watches pays nothing.
"""

import asyncio
import contextvars
import math
from weakref import WeakKeyDictionary

from tidegate.broker import Subscription
from tidegate.errors import BrokerError
from tidegate.runtime.intake import Intake

_POLL_EVERY = 2.0
# A source that is being read and stays empty would announce new messages by delivering them.
_POLL_IDLE_EVERY = 60.0
_POLL_TIMEOUT = 5.0
# Ten ticks, so that work which ends in bursts evens out.
_SHORTEST_RATE = 1.0

_ALL: WeakKeyDictionary[Intake, Gauges] = WeakKeyDictionary()


class Gauges:
    def __init__(self) -> None:
        self.poll: asyncio.Task[None] | None = None
        self._backlog: int | None = None
        self._polled_at = -math.inf
        self._offered = 0
        self._marks: list[tuple[float, int]] = []

    def backlog(self, intake: Intake) -> int | None:
        """The latest figure. Asks the broker for the next one, in the background, if that is due."""
        now, subscription = intake.clock.now(), intake.subscription
        if subscription is None:
            return None
        reading = (
            intake.holding is not None
            and intake.from_source < intake.window.size
            and not intake.tally.troubles
        )
        idle = reading and self._backlog == 0 and intake.offered == self._offered
        if self.poll is None and now - self._polled_at >= (_POLL_IDLE_EVERY if idle else _POLL_EVERY):
            self._polled_at, self._offered = now, intake.offered
            self.poll = asyncio.create_task(
                self._ask(subscription), context=contextvars.Context(), eager_start=False
            )
        return self._backlog

    def rate(self, intake: Intake) -> float:
        now, handled = intake.clock.now(), sum(route.handled for route in intake.routes)
        if not self._marks or now - self._marks[-1][0] >= _SHORTEST_RATE:
            self._marks = [*self._marks[-1:], (now, handled)]
        then, before = self._marks[0]
        return (handled - before) / (now - then) if len(self._marks) > 1 else intake.window.rate

    async def _ask(self, subscription: Subscription) -> None:
        try:
            async with asyncio.timeout(_POLL_TIMEOUT):
                self._backlog = max(0, await subscription.backlog())
        except BrokerError, TimeoutError:
            self._backlog = None
        finally:
            self.poll = None


def gauges(intake: Intake) -> Gauges:
    if intake not in _ALL:
        _ALL[intake] = Gauges()
    return _ALL[intake]
