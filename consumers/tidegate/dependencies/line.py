"""Callers that wait for a dependency: by their depth of `Nesting`, by priority, and then in turn."""

import asyncio
import heapq
import itertools
from collections.abc import Callable

from tidegate.dependencies.place import WITHIN


class Line:
    def __init__(self) -> None:
        self.waiters: list[tuple[int, float, int, asyncio.Future[bool]]] = []
        """A heap, deepest first. Those that gave up stay until they reach the front, or `tidy` is called."""
        self._arrivals = itertools.count()

    async def wait(
        self, rank: float, seconds: float | None, give_back: Callable[[], None], depth: int = 0
    ) -> bool:
        """Whether its turn came in time. `give_back` undoes a turn that came too late to be used."""
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[bool] = loop.create_future()
        heapq.heappush(self.waiters, (-depth, rank, next(self._arrivals), turn))
        timer = None if seconds is None else loop.call_later(seconds, _give_up, turn)
        # The blocks around this caller may be what those ahead of it are waiting for.
        for place in (places := WITHIN.get()):
            place.leave()
        try:
            return await turn
        except BaseException:
            if turn.done() and not turn.cancelled() and turn.result():
                give_back()
            raise
        finally:
            if timer is not None:
                timer.cancel()
            for place in places:
                place.come_back()

    def goes_before(self, rank: float, depth: int) -> bool:
        """Whether the front, which must exist, comes before a newcomer."""
        return -self.waiters[0][0] >= depth and self.waiters[0][1] <= rank

    def serve(self, take: Callable[[float, int], bool]) -> None:
        """Gives turns for as long as `take` finds room for the rank and depth at the front."""
        while self.waiters:
            order, rank, _, turn = self.waiters[0]
            if not turn.done():
                if not take(rank, -order):
                    return
                turn.set_result(True)
            heapq.heappop(self.waiters)

    def tidy(self) -> None:
        self.waiters = sorted(waiter for waiter in self.waiters if not waiter[-1].done())


def _give_up(turn: asyncio.Future[bool]) -> None:
    if not turn.done():
        turn.set_result(False)
