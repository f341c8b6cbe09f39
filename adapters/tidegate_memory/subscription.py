"""One worker's membership of a source: it takes its share of the partitions, and feeds its sink."""

import asyncio
import math

from tidegate.broker import Sink
from tidegate.clock import running_clock
from tidegate_memory.assignment import MemoryAssignment
from tidegate_memory.cursor import Cursor
from tidegate_memory.progress import Progress

REVOKE_WITHIN = 10.0
"""Seconds that running handlers get at a hand-over: about what a real group allows."""

# A few milliseconds of a sink's time, after which other callbacks get a turn.
_MAX_BATCH = 1000
# Wall times are good to a microsecond at best, so a shorter timer could fire without the clock moving.
_MIN_TIMER = 0.001


class MemorySubscription:
    """Runs only when woken, by a call or by the one timer of its earliest delayed copy."""

    def __init__(self, progress: Progress, members: list[MemorySubscription], sink: Sink) -> None:
        self.assignment: MemoryAssignment | None = None
        self.closed = False
        self._progress = progress
        self._members = members
        self._sink = sink
        self._loop = asyncio.get_running_loop()
        self._clock = running_clock()
        self._share: list[Cursor] = []
        self._read_ahead = 0
        self._awaits_refill = False
        self._turn = 0
        self._woken = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._revoking: asyncio.Task[None] | None = None
        members.append(self)
        progress.log.watchers.append(self._wake)
        self._rebalance()

    def resize(self, read_ahead: int) -> None:
        self._read_ahead = read_ahead
        self.refill()

    def refill(self) -> None:
        self._awaits_refill = False
        self._wake()

    async def backlog(self) -> int:
        count = sum(cursor.waiting for cursor in self._share)
        if self.assignment:
            count += sum(self.assignment.lanes.values())
        # Whatever the last owner has not settled is about to come here.
        coming = (message.record for other in self._in_the_way() for message in other.unsettled())
        return count + sum(self._progress.cursor(record) in self._share for record in coming)

    async def close(self) -> None:
        self.leave(crashed=False)

    def leave(self, *, crashed: bool) -> None:
        if self.closed:
            return
        self.closed = True
        self._share = []
        self._members.remove(self)
        self._progress.log.watchers.remove(self._wake)
        if self._revoking:
            self._revoking.cancel()
        self._release(crashed=crashed)

    def _rebalance(self) -> None:
        for index, member in enumerate(self._members):
            member._share = self._progress.cursors[index :: len(self._members)]
            member._wake()

    def _in_the_way(self) -> list[MemoryAssignment]:
        """Other members' assignments that still cover part of this one's share."""
        others = (member.assignment for member in self._members if member is not self)
        return [other for other in others if other and not set(other.cursors).isdisjoint(self._share)]

    async def _revoke(self) -> None:
        try:
            await self._sink.revoke(REVOKE_WITHIN)
        finally:
            self._revoking = None
            self._release(crashed=False)

    def _release(self, *, crashed: bool) -> None:
        if self.assignment:
            self.assignment.end(crashed=crashed)
            self.assignment = None
        self._set_timer(math.inf)
        self._rebalance()

    def _wake(self) -> None:
        if not self._woken and not self.closed:
            self._woken = True
            self._loop.call_soon(self._run)

    def _run(self) -> None:
        self._woken = False
        if self.closed or self._revoking:
            return
        if (assignment := self.assignment) is None:
            if self._share and not self._in_the_way():
                self.assignment = MemoryAssignment(self._progress, self._share, self._clock, self._wake)
                self.refill()
                self._sink.assigned(self.assignment)
        elif assignment.cursors != self._share:
            self._revoking = self._loop.create_task(self._revoke(), eager_start=False)
        else:
            for lane in list(assignment.recalls):
                if messages := assignment.take_recalled(lane):
                    self._sink.deliver(messages, lane)
                    assignment.close_if_empty(lane)
            if not self.closed:
                self._read(assignment)

    def _read(self, assignment: MemoryAssignment) -> None:
        free = self._read_ahead - len(assignment.held)
        assignment.full = free <= 0
        if assignment.full or self._awaits_refill:
            return
        room, room_bytes = self._sink.room(), self._sink.room_bytes()
        if room <= 0 or room_bytes <= 0:
            self._awaits_refill = True
            return
        if vanished := sum(cursor.skip_vanished() for cursor in assignment.cursors):
            self._sink.vanished(vanished)
        if messages := assignment.take(min(free, room, _MAX_BATCH), room_bytes, self._turn):
            self._turn += 1
            self._wake()
            self._sink.deliver(messages)
        else:
            self._set_timer(min(cursor.next_due for cursor in assignment.cursors))

    def _set_timer(self, due: float) -> None:
        if due == self._timer_due:
            return
        if self._timer:
            self._timer.cancel()
        self._timer_due = due
        if due < math.inf:
            self._timer = self._loop.call_later(max(due - self._clock.wall(), _MIN_TIMER), self._ring)

    def _ring(self) -> None:
        self._timer_due = math.inf
        self._wake()
