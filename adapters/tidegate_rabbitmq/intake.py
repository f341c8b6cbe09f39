"""Delivers the source, its retries and its costly messages, as far as the sink has room."""

import asyncio
from collections import deque

from tidegate_rabbitmq.epoch import Epoch
from tidegate_rabbitmq.feed import Feed
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.replay import Progress
from tidegate_rabbitmq.stock import take
from tidegate_rabbitmq.topology import Kind

FIRST_WINDOW = 16
"""Until a message has shown how large they are."""


class Intake:
    def __init__(self, epoch: Epoch, kind: Kind, size: float) -> None:
        topology = epoch.topology
        self.read_ahead = 0
        self.braked = False
        """Whether the source must not be read."""
        self.progress: Progress | None = None
        self._epoch = epoch
        self._screen = epoch.screen(self._ready)
        # A stream is read again from an offset, so a cancel does not reorder it.
        ordered = topology.ordered and kind != "stream"
        self.source = self._open(topology.source.name, ordered=ordered, copies=False, quorum=kind == "quorum")
        self.retry = self._open(topology.retry.name)
        self.front: Feed | None = None
        self.strays: deque[RabbitMessage] = deque()
        """Shelved messages that were found in another lane's queue."""
        self._saves_to_retry = kind == "quorum" and not ordered
        self._least_size = size
        self._costly: Feed | None = None
        self._costly_wanted = 0
        self._soon = False

    @property
    def waiting(self) -> int:
        return len(self.strays) + sum(feed.stock.pending for feed in self._feeds())

    @property
    def costly_waiting(self) -> int:
        return self._costly.stock.pending if self._costly else 0

    def replay(self, progress: Progress) -> None:
        self.progress = progress
        self.source.on_arrival = lambda feed, messages: self._screen(feed, progress.admit(messages))

    def open_front(self) -> Feed:
        self.front = self._open(self._epoch.topology.front.name, ordered=True)
        return self.front

    def return_costly(self, count: int) -> None:
        self._costly_wanted = max(count, 0)
        if count > 0 and self._costly is None:
            self._costly = self._open(self._epoch.topology.costly.name)
        self.advance_soon()

    def advance_soon(self) -> None:
        """For callers that may be inside `Sink.deliver`."""
        if not self._soon:
            self._soon = True
            asyncio.get_running_loop().call_soon(self.advance)

    def advance(self) -> None:
        self._soon = False
        epoch = self._epoch
        if epoch.delivering:
            epoch.most_room = max(epoch.most_room, epoch.sink.room_bytes())
            self._deliver()
        if epoch.delivering:
            self._steer()

    def tick(self) -> None:
        self.advance()
        if self._room():
            for feed in self.source, self.retry:
                if not feed.stock.pending:
                    feed.top_up()
        if self._costly and self._costly_wanted and not self._costly.stock.waiting:
            self._costly.top_up()

    def _open(self, queue: str, **options: bool) -> Feed:
        feed = self._epoch.open(queue, **options)
        feed.on_arrival, feed.on_acks = self._screen, self.advance
        return feed

    def _feeds(self) -> tuple[Feed, ...]:
        return (self.retry, self.front, self.source) if self.front else (self.retry, self.source)

    def _ready(self, feed: Feed, messages: list[RabbitMessage]) -> None:
        feed.stock.add(messages)
        self.advance()

    def _room(self) -> int:
        if not self._epoch.delivering:
            return 0
        held = self.source.held + self.retry.held + (self.front.held if self.front else 0)
        return max(min(self._epoch.sink.room(), self.read_ahead - held), 0)

    def _deliver(self) -> None:
        if self._costly and self._costly_wanted and self._costly.stock.waiting:
            batch = self._costly.stock.take(*self._space(self._costly_wanted))
            self._costly_wanted -= len(batch)
            self._hand_over(batch)
        if self.strays:
            batch = take(self.strays, *self._space(self.read_ahead))
            for message in batch:
                message.feed.stock.unshelve()
            self._hand_over(batch)
        for feed in self._feeds():
            # The sink may set a batch aside at once, and so have room again.
            while feed.stock.waiting and (batch := feed.stock.take(*self._space(self._room()))):
                self._hand_over(batch)
            if feed.stock.waiting:
                break

    def _space(self, most: int) -> tuple[int, int]:
        """The messages and the bytes that the sink takes now."""
        sink = self._epoch.sink
        return min(most, sink.room()) if self._epoch.delivering else 0, sink.room_bytes()

    def _hand_over(self, batch: list[RabbitMessage]) -> None:
        if batch:
            self._epoch.sink.deliver(batch)  # type: ignore[arg-type]

    def _steer(self) -> None:
        room = max(self._epoch.sink.room_bytes(), 0)
        behind_front = (
            self.front is not None and len(self.front.unacked) - self.front.stock.shelved >= self.read_ahead
        )
        stopped = self.braked or behind_front or (self.progress is not None and not self.progress.unread)
        # A damaged `retry` ends the connection, which charges a delivery to all that the source has sent.
        unproven = self._saves_to_retry and not self.retry.consumer.tag
        self._aim(self.source, 0 if stopped or unproven else self.read_ahead, room)
        self._aim(self.retry, -(-self.read_ahead // 2), room)
        if self._costly:
            self._aim(self._costly, self._costly_wanted and self._costly.held + self._costly_wanted, room)

    def _aim(self, feed: Feed, count: int, room: int) -> None:
        size = max(feed.size, self._least_size if feed.arrivals < FIRST_WINDOW else 0)
        if not size:
            feed.aim(min(count, FIRST_WINDOW), count)
            return
        fits = feed.held + int(room / size)
        # Half, because a new window comes on top of what is held.
        feed.aim(min(count, fits // 2 + 1), min(count, fits + 1))
