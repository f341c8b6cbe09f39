"""Callers that wait for a dependency: by priority, by their depth of `Nesting`, and then in turn."""

import asyncio
import heapq
import itertools
from collections.abc import Callable

from tidegate.dependencies.place import WITHIN


class Line:
    def __init__(self) -> None:
        self.waiters: dict[int, list[tuple[float, int, asyncio.Future[bool]]]] = {}
        """A heap for each depth. Those that gave up stay until they reach its front, or `tidy` is called."""
        self._arrivals = itertools.count()

    @property
    def length(self) -> int:
        return sum(map(len, self.waiters.values()))

    async def wait(
        self, rank: float, seconds: float | None, give_back: Callable[[], None], depth: int = 0
    ) -> bool:
        """Whether its turn came in time. `give_back` undoes a turn that came too late to be used."""
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[bool] = loop.create_future()
        heapq.heappush(self.waiters.setdefault(depth, []), (rank, next(self._arrivals), turn))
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
        """Whether a newcomer must wait behind someone. One that is less deep may lack room that it has."""
        return any(deep >= depth and heap[0][0] <= rank for deep, heap in self.waiters.items())

    def serve(self, take: Callable[[float, int], bool]) -> None:
        """Gives turns for as long as `take` finds room for the rank at the front of some depth."""
        waiting = set(self.waiters)
        while waiting:
            depth = min(waiting, key=lambda depth: (self.waiters[depth][0][0], -depth))
            rank, _, turn = (heap := self.waiters[depth])[0]
            if not turn.done():
                if not take(rank, depth):
                    waiting.remove(depth)
                    continue
                turn.set_result(True)
            heapq.heappop(heap)
            if not heap:
                waiting.remove(depth)
                del self.waiters[depth]

    def tidy(self) -> None:
        self.waiters = {
            depth: left
            for depth, heap in self.waiters.items()
            if (left := sorted(waiter for waiter in heap if not waiter[2].done()))
        }


def _give_up(turn: asyncio.Future[bool]) -> None:
    if not turn.done():
        turn.set_result(False)
