"""A source's pool of lane queues.

The state stream says which lane uses which queue. On an unordered source all workers follow it, so they
fill and drain the same queues, and none depends on another staying alive. Each copy also names its lane: one
that is found in another lane's queue is delivered like a new message.
"""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Sequence

from tidegate_rabbitmq.channel import together
from tidegate_rabbitmq.epoch import Epoch
from tidegate_rabbitmq.intake import Intake
from tidegate_rabbitmq.lane import Lane, read_record, state_key
from tidegate_rabbitmq.link import Away
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.takeover import feed_depth, note_held, take_returned
from tidegate_rabbitmq.topology import Kind, ensure, lane_kind

# Ticks between looks at an empty queue: one where a dead worker's messages may come back, and one where only
# a stray could.
_IDLE_TICKS, _UNUSED_TICKS = 5, 60
# A channel each, and a connection has 2,047.
_MAX_LANES = 1024
# A queue has no way in at its front, so what goes back there stays in memory, outside the sink's count.
_FRONT_BYTES = 8 << 20


class Lanes:
    def __init__(self, epoch: Epoch, intake: Intake, kind: Kind) -> None:
        self.counts: dict[bytes, int] = {}
        self._epoch, self._intake, self._kind = epoch, intake, lane_kind(kind)
        self._pool: list[Lane] = []
        self._named: dict[bytes, Lane] = {}
        self._size = min(epoch.link.options.lanes, _MAX_LANES)
        if kind == "stream" and epoch.topology.ordered:
            # A stream's unfinished messages come again only as it is read, too late to go before a lane's.
            self._size = 0
        self._due: set[Lane] = set()
        self._watched: dict[Lane, int] = {}
        self._ticks = 0

    @property
    def backlog(self) -> int:
        return sum(lane.count for lane in self._pool)

    async def load(self, *, may_declare: bool) -> None:
        epoch = self._epoch
        for key in list(epoch.state.values):
            self._follow(key)
        if not epoch.topology.exclusive:
            epoch.state.on_change = self._follow
        recorded = list(self._pool)
        await together(self._find(lane.index) for lane in recorded)
        for index in range(len(recorded), _MAX_LANES):
            if not await self._find(index) and index >= len(self._pool):
                break
        if may_declare:
            await ensure(epoch.link, *(lane.queue for lane in self._pool if lane.exists and not lane.away))
        else:
            self._size = min(self._size, sum(lane.exists for lane in self._pool))
        await together(map(self._count, self._pool))
        self._vacate()

    async def take_over(self) -> None:
        if self._epoch.topology.ordered:
            await together(map(self._take_over, self._pool))

    def restore(self) -> None:
        """Put each lane's earlier messages, wherever they came back, at its front."""
        feeds, found = self._epoch.feeds, defaultdict(list)
        records = {
            lane: read_record(self._epoch.state.values.get(state_key(lane.index))) for lane in self._pool
        }
        if any(ahead for _, ahead in records.values()):
            # Of messages that are alike, those in the front queue came before those in the source.
            for feed in sorted(feeds, key=lambda feed: feed is self._intake.source):
                for message in feed.stock.waiting:
                    found[message.fingerprint()].append(message)
        for lane, (name, marks) in records.items():
            if name is not None and name == lane.name:
                alike = {mark: iter(found.get(mark, ())) for mark in marks}
                ahead = [message for mark in marks if (message := next(alike[mark], None))]  # type: ignore[assignment]
                lane.ahead = {message: rank for rank, message in enumerate(ahead)}
                lane.put_back(ahead)
        shelved = {message for lane in self._pool for message in lane.front}
        for feed in feeds:
            feed.stock.shelve_waiting(shelved)
        for lane in self._pool:
            self._sort_out(lane)
            self._changed(lane)

    def set_aside(
        self, name: bytes, messages: Sequence[RabbitMessage], ahead: Sequence[RabbitMessage]
    ) -> bool:
        lane = self._named.get(name) or self._take_free()
        if lane is None or not self._can_put_back(lane, messages):
            return False
        if name not in self.counts:
            self._rename(lane, name)
            lane.reopen(name, ahead if self._epoch.topology.ordered else ())
        back, later = [], []
        for message in messages:
            feed = message.feed
            if (feed is lane.feed and message.lane == name) or message in lane.ahead:
                feed.stock.shelve()
                back.append(message)
            elif not feed.channel.error:
                later.append(message)
        if back:
            lane.put_back(back)
        lane.append(later)
        self._changed(lane)
        return True

    def recall(self, name: bytes, count: int) -> None:
        if name in self.counts:
            self._named[name].wanted = max(count, 0)
            self._changed(self._named[name])

    async def tick(self) -> None:
        self._ticks += 1
        due = []
        for lane in list(self._pool):
            lane.forget_settled()
            if lane.feed and lane.wanted and not lane.feed.stock.waiting:
                lane.feed.top_up()
            if lane.count:
                self._watched[lane] = self._ticks + _IDLE_TICKS
            shared = lane.name is not None and not self._epoch.topology.exclusive
            period = _IDLE_TICKS if shared or lane.away else _UNUSED_TICKS
            if self._ticks <= self._watched.get(lane, 0) or not self._ticks % period:
                due.append(lane)
        await together(lane.look() for lane in due)
        self._vacate()

    def note_held(self) -> None:
        for lane in self._pool:
            if lane.feed:
                note_held(self._epoch, lane.feed, self._kind)

    async def flush(self) -> None:
        if writing := [lane.writing for lane in self._pool if lane.writing]:
            await asyncio.wait(writing)

    async def _find(self, index: int) -> bool:
        epoch = self._epoch
        try:
            found = await epoch.link.depth(epoch.topology.lane(index, self._kind).name) is not None
        except Away as error:
            self._lane(index).do_without(error)
            found = True
        if found:
            self._lane(index).exists = True
        return found

    def _vacate(self) -> None:
        """A lane whose queue is away takes another. What it leaves there is sorted out later."""
        for lane in self._pool:
            if lane.away:
                self._rename(lane, None)

    async def _count(self, lane: Lane) -> None:
        epoch = self._epoch
        if epoch.topology.exclusive and lane.name is not None:
            epoch.state.kept.add(state_key(lane.index))
        if epoch.topology.exclusive and not epoch.topology.ordered:
            lane.stored = (await epoch.link.sure_depth(lane.queue.name)).messages
        else:
            depth = await lane.depth()
            lane.stored = depth.messages if depth else 0

    async def _take_over(self, lane: Lane) -> None:
        epoch = self._epoch
        lane.stored = 0
        if not (await epoch.link.sure_depth(lane.queue.name)).doubtful:
            feed = lane.open_feed()
            feed.stock.add(await take_returned(epoch, feed, self._kind))
            lane.stored = (await feed_depth(epoch, feed, self._kind)).messages

    def _can_put_back(self, lane: Lane, messages: Sequence[RabbitMessage]) -> bool:
        back = [each for each in messages if each.feed is lane.feed and each.lane == lane.name]
        if not back or all(each in lane.ahead for each in back):
            return True
        fronts = itertools.chain(back, *(each.front for each in self._pool))
        return sum(each.size for each in fronts) <= _FRONT_BYTES

    def _lane(self, index: int) -> Lane:
        while len(self._pool) <= index:
            queue = self._epoch.topology.lane(len(self._pool), self._kind)
            self._pool.append(Lane(self._epoch, len(self._pool), queue, self._changed))
        return self._pool[index]

    def _take_free(self) -> Lane | None:
        free = [lane for lane in self._pool[: self._size] if lane.free]
        # One that was busy lately may be another worker's, or about to fill.
        for lane in free:
            if (
                self._epoch.topology.exclusive
                or lane.name is None
                or self._watched.get(lane, 0) < self._ticks
            ):
                return lane
        return self._lane(len(self._pool)) if len(self._pool) < self._size else next(iter(free), None)

    def _follow(self, key: str) -> None:
        number = key.removeprefix("lane ")
        if number != key and number.isdecimal() and len(number) < 5 and int(number) < _MAX_LANES:
            lane = self._lane(int(number))
            self._rename(lane, read_record(self._epoch.state.values.get(key))[0])
            self._watched[lane] = self._ticks + _IDLE_TICKS
            self._changed(lane)

    def _rename(self, lane: Lane, name: bytes | None) -> None:
        """The latest record wins both the queue and the name."""
        if name is not None and (other := self._named.get(name, lane)) is not lane:
            self._rename(other, None)
        if lane.name != name:
            if lane.name is not None:
                del self._named[lane.name]
                self.counts.pop(lane.name, None)
            self._intake.strays.extend(lane.front)
            lane.name, lane.wanted, lane.front = name, 0, {}
            self._changed(lane)
        if name is not None:
            self._named[name] = lane

    def _changed(self, lane: Lane) -> None:
        self._publish(lane)
        if not self._due:
            asyncio.get_running_loop().call_soon(self._serve)
        self._due.add(lane)

    def _publish(self, lane: Lane) -> None:
        if lane.name is not None:
            if lane.count:
                self.counts[lane.name] = lane.count
            else:
                self.counts.pop(lane.name, None)
                lane.wanted = 0

    def _serve(self) -> None:
        due, self._due = self._due, set()
        for lane in due:
            if self._epoch.delivering:
                self._sort_out(lane)
                self._deliver(lane)
            if self._epoch.delivering:
                self._epoch.guard(lane.steer)

    def _sort_out(self, lane: Lane) -> None:
        """Hand on what does not belong to the lane. A queue whose record is lost is named by its messages."""
        if not (feed := lane.feed) or not feed.stock.waiting:
            return
        if lane.name is None and feed.stock.waiting[0].lane not in self._named:
            self._rename(lane, feed.stock.waiting[0].lane)
        while feed.stock.waiting and (lane.name is None or feed.stock.waiting[0].lane != lane.name):
            feed.stock.shelve()
            self._intake.strays.append(feed.stock.pop())
            self._intake.advance_soon()
        self._publish(lane)

    def _deliver(self, lane: Lane) -> None:
        batch = list(itertools.islice(lane.front, lane.wanted))
        for message in batch:
            message.feed.stock.unshelve()
            for each in self._pool:
                if message in each.front:
                    del each.front[message]
                    if each is not lane:
                        self._publish(each)
        stock = lane.feed.stock if lane.feed else None
        while stock and stock.waiting and len(batch) < lane.wanted and stock.waiting[0].lane == lane.name:
            batch.append(stock.pop())
        if batch:
            lane.wanted -= len(batch)
            self._changed(lane)
            self._epoch.sink.deliver(batch, lane.name)  # type: ignore[arg-type]
