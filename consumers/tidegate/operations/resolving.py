"""Redriving and purging parked messages, a batch at a time."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple, Protocol

from tidegate.broker import Parked
from tidegate.clock import running_clock
from tidegate.dependencies.calls import TICK
from tidegate.operations.desk import Desk
from tidegate.operations.findings import Kind, kind_of, precedence
from tidegate.operations.wire import Question

log = logging.getLogger("tidegate")

# A batch is what a kill -9 can repeat, and what is held in memory.
_LARGEST_BATCH = 1000
_BATCH_BYTES = 8 << 20
_SMALLEST_BATCH = 10
# Seconds of a fixed rate in one batch. That covers its five round trips, at up to 0.4 s each.
_LONGEST_SPAN = 2.0
# Workers that always have a backlog still get the smallest batch this often.
_LONGEST_YIELD = 1.0
# For a batch to reach the workers, before their answer may double the next.
_TO_ARRIVE = 0.01
# Asking takes five round trips, so workers that keep up with the largest batch are believed for this long.
_BELIEVED_FOR = 0.05


class Resolved(NamedTuple):
    done: int
    waiting: str = ""
    """What holds the next batch back, if anything does."""


OnResolved = Callable[[Resolved], None]


class Pace(Protocol):
    async def next_batch(self, waiting: Callable[[str], None]) -> int:
        """Wait until more may go, and say how many."""


class FullSpeed:
    async def next_batch(self, waiting: Callable[[str], None]) -> int:
        return _LARGEST_BATCH


class FixedRate:
    """A batch is a tick's worth, or more while the broker takes longer than that over each."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._now = running_clock().now
        self._due = self._began = self._now()
        self._took = 0.0

    async def next_batch(self, waiting: Callable[[str], None]) -> int:
        before, self._took = self._took, self._now() - self._began
        # The shorter of two, so that time lost to a stall is not made up for in a burst.
        span = max(TICK, min(before, self._took, _LONGEST_SPAN))
        size = max(1, min(_LARGEST_BATCH, int(self._rate * span)))
        await asyncio.sleep(self._due - self._now())
        self._began = self._now()
        self._due = max(self._due + size / self._rate, self._began)
        return size


class WorkersPace:
    """Doubles the batch while the workers have nothing waiting, and holds back while they have."""

    def __init__(self, desk: Desk, source: str, tenant: str | None) -> None:
        self._desk = desk
        self._about = Question(source=source, tenant=tenant)
        self._size = _SMALLEST_BATCH // 2
        self._nobody = False
        self._ask_at = -math.inf

    async def next_batch(self, waiting: Callable[[str], None]) -> int:
        now = running_clock().now
        began, held_back = now(), False
        while not self._nobody and began >= self._ask_at:
            await asyncio.sleep(TICK if held_back else _TO_ARRIVE * (self._size < _LARGEST_BATCH))
            roll = await self._desk.ask(about=self._about)
            findings = [each.finding for each in roll.answers if each.finding and each.replay is None]
            if not findings and not roll.silent:
                log.warning("No worker reads %r now. The messages will wait for one", self._about.source)
                self._nobody = True
                break
            # One worker's retry tells more than another's limit, but it is the limit that sets the pace.
            worst = min(findings, key=lambda each: (kind_of(each).value, precedence(each)), default=None)
            kind = kind_of(worst) if worst else Kind.BLOCKED
            if kind in (Kind.CLEAR, Kind.RESTING):
                self._size = self._size if held_back else min(2 * self._size, _LARGEST_BATCH)
                if self._size == _LARGEST_BATCH and not held_back:
                    self._ask_at = now() + _BELIEVED_FOR
                return max(self._size, _SMALLEST_BATCH)
            if kind is Kind.BUSY and now() - began >= _LONGEST_YIELD:
                self._size = max(self._size // 2, _SMALLEST_BATCH)
                return _SMALLEST_BATCH
            held_back = True
            waiting(worst.text if worst else "No worker answers.")
            if kind is Kind.BLOCKED:
                await asyncio.sleep(_LONGEST_YIELD)
        return _LARGEST_BATCH


async def resolve(
    chosen: AsyncIterator[Parked],
    act: Callable[[list[Parked]], Awaitable[None]],
    pace: Pace,
    on_progress: OnResolved,
) -> int:
    done = 0

    async def finish(batch: list[Parked]) -> None:
        nonlocal done
        await act(batch)
        done += len(batch)
        on_progress(Resolved(done))

    async def finish_whole(batch: list[Parked]) -> None:
        """Cancelled between the copy and the removal, a redrive would repeat the batch on its next run."""
        step = asyncio.ensure_future(finish(batch))
        try:
            await asyncio.shield(step)
        except asyncio.CancelledError:
            await step
            raise

    batch: list[Parked] = []
    async for parked in chosen:
        if not batch:
            size, room = await pace.next_batch(lambda why: on_progress(Resolved(done, why))), _BATCH_BYTES
        batch.append(parked)
        room -= parked.message.size
        if len(batch) >= size or room <= 0:
            await finish_whole(batch)
            batch = []
    if batch:
        await finish_whole(batch)
    return done
