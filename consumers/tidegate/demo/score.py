"""What one consumer achieved, measured around its calls to the database and in the same way for all."""

import asyncio
from collections import Counter
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from tidegate.demo import story
from tidegate.demo.story import Work
from tidegate.simulation.service import Service


class Result(NamedTuple):
    name: str
    sent: int
    finished: int
    quiet_median: float
    quiet_p99: float
    """From sending to finishing. A payment that is unfinished counts with its wait so far."""
    done_at: dict[str, float]
    """When the last message of each kind was finished, if all of them were."""
    timeouts: int


class Score:
    """Owns the consumer's copy of the database."""

    def __init__(self, name: str, now: Callable[[], float]) -> None:
        self.name = name
        self.database = Service(story.database(0), Random(0))
        self._now = now
        self._sent = self._timeouts = 0
        self._left: Counter[str] = Counter()
        self._last_at: dict[str, float] = {}
        self._quiet: dict[int, Work] = {}
        self._waits: list[float] = []
        self._waits_seen = 0

    def sent(self, work: Work) -> None:
        self._sent += 1
        self._left[work.kind] += 1
        if work.kind == "quiet":
            self._quiet[work.number] = work

    async def handle(self, work: Work) -> None:
        """The whole of every consumer's handler."""
        try:
            async with asyncio.timeout(story.TIMEOUT):
                await self.database.call()
        except TimeoutError:
            self._timeouts += 1
            raise
        self._left[work.kind] -= 1
        now = self._last_at[work.kind] = self._now()
        if self._quiet.pop(work.number, None):
            self._waits.append(now - work.at)

    def recent_wait(self) -> float:
        """The longest wait of a quiet tenant since this was last asked."""
        recent, self._waits_seen = self._waits[self._waits_seen :], len(self._waits)
        return max([*recent, *self._waiting()], default=0.0)

    def result(self) -> Result:
        waits = sorted([*self._waits, *self._waiting()])
        return Result(
            self.name,
            self._sent,
            self._sent - self._left.total(),
            waits[len(waits) // 2],
            waits[len(waits) * 99 // 100],
            {kind: at for kind, at in self._last_at.items() if not self._left[kind]},
            self._timeouts,
        )

    def _waiting(self) -> list[float]:
        return [self._now() - work.at for work in self._quiet.values()]
