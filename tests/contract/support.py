"""A worker that keeps the framework's side of the contract, and little more."""

import asyncio

from tests.rigs import RecordingSink, on
from tidegate.broker import Source
from tidegate.history import History

on_logs = on("memory", "kafka")
on_servers = on("kafka", "rabbitmq", "quorum")

FAILED = History(attempts=2, spent=1.5, due=1_700_000_003.25, first_failed=1_700_000_000.5, reason="error")
REJECTED = FAILED._replace(reason="rejected", error="ValueError: negative amount")
END = b"end"


def numbered(count, prefix=b""):
    return [b"%s%d" % (prefix, number) for number in range(count)]


def bodies(messages):
    return [message.body for message in messages]


def firsts(items):
    """Without repeats, which a crash allows."""
    return list(dict.fromkeys(items))


def look(message):
    """Everything that must be the same after a copy."""
    return message.source, message.id, message.timestamp, message.body, message.key, list(message.headers)


def attempts(message):
    return message.history.attempts if message.history else 0


async def quiet():
    """Time for something to happen that must not. A slow machine can only make such a check pass."""
    await asyncio.sleep(0.25)


async def parked(broker, source):
    async with broker.parking(source) as parking:
        return [each async for each in parking]


class Worker(RecordingSink):
    """A lane is a message's key. Later messages of an open lane are set aside, and noted in `diverted`."""

    @classmethod
    async def start(cls, rig, source, *, group=None, read_ahead=1000, crashable=False, **options):
        worker = cls(**options)
        worker.rig = rig
        worker.diverted = []
        worker.source = source if isinstance(source, str) else source.name
        worker.broker = await rig.connect(group, crashable=crashable)
        return await rig.subscribe(worker.broker, source, worker, read_ahead)

    def deliver(self, messages, lane=None):
        if lane is None and self.assignment is not None:
            later = [message for message in messages if message.key in self.assignment.lanes]
            messages = [message for message in messages if message.key not in self.assignment.lanes]
            self.diverted += later
            for message in later:
                if not self.assignment.set_aside(message.key, [message]):
                    self.breaches.append("refused to append to an open lane")
        super().deliver(messages, lane)

    async def stop(self):
        self.held = []
        await self.subscription.close()
        await self.broker.close()

    async def crash(self):
        await self.rig.crash(self.broker)

    async def open_lane(self, lane, messages, ahead=()):
        await self.until(lambda: self.assignment.set_aside(lane, messages, ahead), "a free lane")

    async def recall(self, lane, count):
        """Wait for exactly `count` more messages from a lane."""
        recalled = self.recalled.setdefault(lane, [])
        start = len(recalled)
        while (got := len(recalled)) < start + count:
            self.assignment.recall(lane, start + count - got)
            await self.until(lambda: len(recalled) > got, "recalled messages")
        assert len(recalled) == start + count
        return recalled[start:]

    async def drain(self):
        """Settle everything up to a new last message, lanes included. Returns every other delivery."""
        await self.owning()
        self.settles = True
        self.settle(*self.held)
        await self.rig.produce(self.source, [END])

        def drained():
            lanes = dict(self.assignment.lanes) if self.assignment else {}
            for lane in lanes:
                self.assignment.recall(lane, 1000)
            return END in self.bodies and not any(lanes.values())

        await self.until(drained, "the last message, and empty lanes")
        return [message for message in self.messages if message.body != END]

    async def backlog_of(self, count):
        found = None

        async def reached():
            nonlocal found
            found = await self.subscription.backlog()
            return found == count

        try:
            await self.until(reached)
        except AssertionError:
            raise AssertionError(f"The backlog stays at {found}, not {count}") from None


async def holding(rig, records, *, ordered=False, **options):
    """A worker on a new source, and the records as it received them."""
    source = await rig.source()
    await rig.produce(source, records)
    worker = await Worker.start(rig, Source(source, ordered), **options)
    return worker, await worker.received(len(records))


async def successor(worker, *, ordered=False, **options):
    return await Worker.start(worker.rig, Source(worker.source, ordered), **options)
