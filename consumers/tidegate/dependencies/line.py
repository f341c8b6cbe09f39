"""Callers that wait for a dependency, by priority and then in turn."""

import asyncio
import heapq
import itertools
from collections.abc import Callable


class Line:
    def __init__(self) -> None:
        self.waiters: list[tuple[float, int, asyncio.Future[None]]] = []
        """A heap. Those that gave up stay in it until they reach the front, or `tidy` is called."""
        self._arrivals = itertools.count()

    async def wait(self, rank: float, seconds: float | None, give_back: Callable[[], None]) -> bool:
        """Whether its turn came in time. `give_back` undoes a turn that came too late to be used."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self.waiters, (rank, next(self._arrivals), turn))
        try:
            async with asyncio.timeout(seconds):
                await turn
        except BaseException as error:
            if turn.done() and not turn.cancelled():
                give_back()
            if isinstance(error, TimeoutError):
                return False
            raise
        return True

    def serve(self, take: Callable[[float], bool]) -> None:
        """Gives turns for as long as `take` finds room for the rank at the front."""
        while self.waiters:
            rank, _, turn = self.waiters[0]
            if not turn.done():
                if not take(rank):
                    return
                turn.set_result(None)
            heapq.heappop(self.waiters)

    def tidy(self) -> None:
        self.waiters = sorted(waiter for waiter in self.waiters if not waiter[2].done())
