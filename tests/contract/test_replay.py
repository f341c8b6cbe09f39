"""Bounded reads outside the group."""

from tests.rigs import Record
from tidegate.broker import Replay, Source
from tidegate.clock import running_clock

from .support import FAILED, REJECTED, Worker, bodies, look, numbered, on_logs, parked, quiet


async def replay_of(rig, records):
    """A replay of `records`: the source's own on a log, and a backlog queue's on RabbitMQ."""
    source = await rig.source()
    queue = None if rig.partitioned else await rig.source()
    await rig.produce(queue or source, records)
    return Source(source, replay=Replay("again", queue=queue))


async def test_a_replay_resumes_by_name_and_ends(rig):
    source = await replay_of(rig, numbered(10))
    assert await (await rig.connect()).count(source) == 10
    worker = await Worker.start(rig, source, read_ahead=0)
    assert await worker.subscription.backlog() > 0
    worker.subscription.resize(100)
    messages = await worker.received(10)
    assert bodies(messages) == numbered(10)
    worker.settle(*messages[:3], *messages[4:8])
    await worker.stop()

    worker = await Worker.start(rig, source, settle=True)
    await worker.received(3)
    await worker.backlog_of(0)
    assert worker.bodies == [b"3", b"8", b"9"]
    if rig.partitioned:
        assert await rig.unsettled(source.name) == 10


async def test_a_replay_retries_by_itself_and_parks_with_the_group(rig):
    source = await replay_of(rig, [b"retried", b"rejected"])
    live = await Worker.start(rig, source.name, settle=True)
    worker = await Worker.start(rig, source)
    retried, rejected = await worker.received(2)
    await worker.assignment.park(rejected, REJECTED)
    await worker.assignment.delay(retried, FAILED, 1)
    worker.settle(retried, rejected)
    assert await worker.subscription.backlog() > 0 or len(worker.messages) == 3

    copy = (await worker.received(3))[2]
    assert (look(copy), copy.history) == (look(retried), FAILED)
    worker.settle(copy)
    await worker.backlog_of(0)
    assert [look(each.message) for each in await parked(live.broker, source.name)] == [look(rejected)]
    assert bodies(await live.drain()) == ([b"retried", b"rejected"] if rig.partitioned else [])


@on_logs
async def test_a_replay_reads_between_two_times_or_offsets(rig):
    source = await rig.source()
    start = int(running_clock().wall()) - 100
    await rig.produce(source, [Record(body, timestamp=start + n) for n, body in enumerate(numbered(10))])
    broker = await rig.connect()
    for replay, expected in [
        (Replay("times", since=start + 2.5, until=start + 6.5), numbered(10)[3:7]),
        (Replay("offsets", offsets={0: range(8, 50)}), [b"8", b"9"]),
        (Replay("future", since=start + 50), []),
    ]:
        assert await broker.count(Source(source, replay=replay)) == len(expected)
        worker = await Worker.start(rig, Source(source, replay=replay), settle=True)
        await worker.received(len(expected))
        await worker.backlog_of(0)
        assert worker.bodies == expected


@on_logs
async def test_the_range_is_fixed_by_the_first_read_and_not_by_counting(rig):
    source = await replay_of(rig, numbered(2))
    assert await (await rig.connect()).count(source) == 2
    await rig.produce(source.name, [b"2"])
    worker = await Worker.start(rig, source)
    await worker.received(3)
    await rig.produce(source.name, [b"late"])
    await worker.stop()

    worker = await Worker.start(rig, source, settle=True)
    await worker.received(3)
    await worker.backlog_of(0)
    await quiet()
    assert worker.bodies == numbered(3)
