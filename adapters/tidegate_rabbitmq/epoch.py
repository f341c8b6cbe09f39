"""What the parts of one assignment share: the link, the stored state, the feeds and the tasks."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from tidegate.broker import Sink
from tidegate.errors import BrokerError
from tidegate.reasons import Reason
from tidegate_rabbitmq.brake import Brake
from tidegate_rabbitmq.channel import ignore
from tidegate_rabbitmq.copies import Outgoing, wrap
from tidegate_rabbitmq.feed import Feed
from tidegate_rabbitmq.histories import Histories
from tidegate_rabbitmq.link import Link
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.state import State
from tidegate_rabbitmq.topology import Queue, Topology, send, warn_deleted

log = logging.getLogger("tidegate.rabbitmq")

Ready = Callable[[Feed, list[RabbitMessage]], None]

_RETRY_PAUSE = _RESCUE_TIME = 1.0
# One message of the largest size that the broker takes by default.
_SLACK_BYTES = 16 << 20
_OVERFLOW_GRACE = 10.0


class Ending(NamedTuple):
    within: float
    """What `Sink.revoke` is given."""
    error: BaseException | None = None


class Epoch:
    def __init__(self, link: Link, topology: Topology, brake: Brake, source: str, sink: Sink) -> None:
        self.link, self.topology, self.brake, self.sink = link, topology, brake, sink
        self.ending: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        self.delivering = False
        self.on_lost: Callable[[], None] = ignore
        self.feeds: list[Feed] = []
        self.state = State(link, topology.state.name)
        self.state.tail.channel.on_lost = self.lose
        self.histories = Histories(self.state)
        self.follows_whole = False
        """Whether the last owner of an ordered quorum queue died after a whole takeover."""
        self.most_room = 0
        """The most bytes that the sink has had room for, which is about its cap."""
        self.outsize = 0.0
        """The size of messages that came too large for their window, for the next epoch to start from."""
        self._deleted: set[str] = set()
        self._refusals: dict[object, str] = {}
        self._reported: str | None = None
        self._source = source
        self._tasks: set[asyncio.Task[None]] = set()
        self._screenings: set[asyncio.Task[None]] = set()

    def end(self, within: float, error: BaseException | None = None) -> None:
        self.delivering = False
        if not self.ending.done():
            self.ending.set_result(Ending(within, error))

    def lose(self, error: BaseException) -> None:
        self.on_lost()
        self.end(0, error)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run it until the epoch is over. Its failure ends the epoch."""
        task = asyncio.create_task(work, eager_start=False)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def guard(self, step: Callable[[], None]) -> None:
        """For a step that may open a feed, and whose caller cannot raise."""
        try:
            step()
        except BrokerError as error:
            self.lose(error)

    def open(self, queue: str, *, ordered: bool = False, copies: bool = True, quorum: bool = True) -> Feed:
        feed = Feed(self.link.channel(), queue, self._source, ordered=ordered, copies=copies, quorum=quorum)
        feed.channel.on_lost = self.lose
        self.feeds.append(feed)
        return feed

    def screen(self, ready: Ready) -> Ready:
        """A `Feed.on_arrival` that passes messages on in order, once redeliveries have their history."""

        def arrived(feed: Feed, messages: list[RabbitMessage]) -> None:
            if feed.stock.screening:
                feed.stock.screen(messages)
            elif any(message.redelivered for message in messages):
                feed.stock.screen(messages)
                self._spawn_screening(self._look_up(feed, ready))
            else:
                ready(feed, messages)
            if feed.stock.pending:
                self._bound(feed, messages[-1].size if messages else 0)

        return arrived

    def at_risk(self, message: RabbitMessage) -> bool:
        return self.link.options.at_risk(message.deliveries)

    @property
    def endangered(self) -> bool:
        """Whether giving back would return messages that are at risk."""
        return any(
            self.at_risk(message)
            for feed in self.feeds
            if feed.queue == self.topology.source.name
            for message in feed.unacked.values()
        )

    async def finish_rescues(self) -> None:
        """So that a fault which keeps ending epochs early cannot keep them from being done."""
        while self._screenings and self.endangered:
            await asyncio.wait(self._screenings)

    async def rescue(self, queue: Queue, messages: list[RabbitMessage], copies: list[Outgoing]) -> None:
        """Replace messages that are at risk with copies. If that is slow, other workers must not get them."""
        copying = self.spawn(self.insist(lambda: self.copy(queue, copies)))
        await asyncio.wait([copying], timeout=_RESCUE_TIME)
        if slow := not copying.done():
            await self.brake.apply(self.link)
        await copying
        for message in messages:
            message.feed.release(message)
        if slow:
            await self.brake.clear(self.link)

    async def copy(self, queue: Queue, copies: Sequence[Outgoing]) -> None:
        if await send(self.link, queue, copies) and queue.name not in self._deleted:
            self._deleted.add(queue.name)
            warn_deleted(queue)

    async def insist(self, attempt: Callable[[], Awaitable[object]]) -> None:
        """Repeat until the broker accepts, and report it meanwhile."""
        while True:
            try:
                await attempt()
            except BrokerError as error:
                if self.link.lost.done():
                    raise
                self._refusals[attempt] = str(error)
                self.report()
                await asyncio.sleep(_RETRY_PAUSE)
            else:
                self._refusals.pop(attempt, None)
                return

    def report(self) -> None:
        alarm = "RabbitMQ has a memory or disk alarm, and takes no messages" if self.link.blocked else None
        self._report(alarm or next(iter(self._refusals.values()), None))

    async def stop_feeds(self) -> None:
        await asyncio.gather(*(feed.stop() for feed in self.feeds), return_exceptions=True)

    async def give_back(self, timeout: float) -> None:
        """Return what is held, with a note that nobody crashed."""
        held = [each for feed in self.feeds if not feed.channel.error for each in feed.unacked.values()]
        with contextlib.suppress(BrokerError, TimeoutError):
            async with asyncio.timeout(0 if self.link.blocked else timeout):
                await self.histories.give_back(held)
        await asyncio.gather(*(feed.close() for feed in self.feeds), return_exceptions=True)

    def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    def abandon(self) -> None:
        self.cancel_tasks()
        for feed in self.feeds:
            feed.abandon()
        self.state.tail.channel.close()
        self._report(None)

    def _report(self, detail: str | None) -> None:
        if detail != self._reported:
            self._reported = detail
            self.sink.trouble(Reason.COPY_REFUSED, detail)

    def _spawn_screening(self, work: Coroutine[Any, Any, None]) -> None:
        self._screenings.add(task := self.spawn(work))
        task.add_done_callback(self._screenings.discard)

    async def _look_up(self, feed: Feed, ready: Ready) -> None:
        topology = self.topology
        while messages := list(feed.stock.screening):
            again = [message for message in messages if message.redelivered]
            if again and not (topology.exclusive or self.link.blocked):
                # Another worker may have written about them a moment ago.
                await self.state.tail.catch_up()
            await self.histories.explain(again, can_write=not self.link.blocked)
            feed.stock.screened(len(messages))
            if feed.queue == topology.source.name and not topology.ordered and any(map(self.at_risk, again)):
                at_risk = [message for message in messages if self.at_risk(message)]
                self._spawn_screening(
                    self.rescue(topology.retry, at_risk, [wrap(each, each.history) for each in at_risk])
                )
                messages = [message for message in messages if not self.at_risk(message)]
            ready(feed, messages)

    def _bound(self, feed: Feed, latest: int) -> None:
        """The broker sends a whole window, however much the messages have grown since it was chosen.

        When that is too much, the rest is dropped unread, and comes again in the next epoch.
        """
        allowed = self.most_room + _SLACK_BYTES
        count = feed.stock.pending
        if count > 1 and count * max(feed.size, latest) > allowed:
            sizes = [message.size for some in (feed.stock.waiting, feed.stock.screening) for message in some]
            if sum(sizes) > allowed + max(sizes):
                log.warning("Messages in %r outgrew their prefetch, so it starts again", feed.queue)
                feed.channel.receive(ignore)
                self.outsize = max(sizes)
                self.end(_OVERFLOW_GRACE)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.lose(error)
