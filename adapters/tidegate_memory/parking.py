"""One pass over a source's parked messages."""

from collections.abc import AsyncIterator, Sequence

from tidegate.broker import Parked
from tidegate.clock import running_clock
from tidegate_memory.progress import Progress


class MemoryParking:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._ids = list(progress.parked)

    async def __aiter__(self) -> AsyncIterator[Parked]:
        for id in self._ids:
            if id in self._progress.parked:
                yield self._progress.look(id)

    async def redrive(self, parked: Sequence[Parked]) -> None:
        wall = running_clock().wall()
        for each in parked:
            self._progress.redrive(each.id, wall)

    async def purge(self, parked: Sequence[Parked]) -> None:
        for each in parked:
            self._progress.parked.pop(each.id, None)
