"""The memory broker's own methods, and its life on a virtual clock."""

import asyncio
import math

import pytest

from tests.contract.support import FAILED, Worker, bodies, holding, numbered, successor
from tests.rigs import RecordingSink, on
from tidegate.broker import Replay, Source
from tidegate.clock import running_clock
from tidegate.errors import BrokerError, ConfigError
from tidegate.history import SUSPECTED
from tidegate.urls import open_broker
from tidegate_memory import Memory

virtual = pytest.mark.looptime
in_memory = on("memory")


@pytest.mark.parametrize("url", ["memory://?partitions=2", " MEMORY:///?Partitions=2\r\n"])
def test_the_url_sets_the_number_of_partitions(url):
    memory = open_broker(url)
    for body in numbered(3):
        memory.append("s", body)
    assert [(m.body, m.id) for m in memory.published("s")] == [
        (b"0", "s:0:0"),
        (b"1", "s:1:0"),
        (b"2", "s:0:1"),
    ]


@pytest.mark.parametrize("url", ["memory://host", "memory://?partitions=0", "memory://?size=1", "kafka://"])
def test_other_urls_are_refused(url):
    with pytest.raises(ConfigError, match="memory://"):
        Memory(url)


def test_partitions_cannot_change_after_the_first_use():
    memory = Memory()
    memory.create("s", 3)
    memory.create("s", 3)
    with pytest.raises(ConfigError, match="partitions is 3"):
        memory.create("s", 2)
    with pytest.raises(ConfigError, match="at least 1"):
        memory.create("t", 0)


def test_only_twins_share_a_store():
    memory = Memory()
    memory.twin().append("s", b"shared")
    assert bodies(memory.published("s")) == [b"shared"]
    assert Memory().published("s") == []


def test_state_outlives_the_event_loop():
    memory = Memory()
    for body in numbered(2):
        memory.append("s", body)

    async def take_one():
        await memory.connect("g")
        sink = RecordingSink(capacity=1, settle=True)
        (await memory.subscribe(Source("s"), sink)).resize(10)
        await sink.received(1)
        await memory.close()
        return sink.bodies

    assert [asyncio.run(take_one()) for _ in range(2)] == [[b"0"], [b"1"]]


async def test_looking_creates_no_source():
    memory = Memory()
    await memory.connect("g")
    assert await memory.count(Source("s", replay=Replay("r"))) == 0
    assert [each.status for each in await memory.inspect(Source("s"))] == ["ok"]
    async with memory.parking("s") as parking:
        assert [each async for each in parking] == []
    assert (memory.published("s"), memory.unsettled("s", "g"), await memory.sources()) == ([], 0, [])


@virtual
@in_memory
async def test_delays_and_timestamps_follow_the_virtual_clock(rig):
    await asyncio.sleep(1000.123456)
    began = running_clock().wall()
    worker, (message,) = await holding(rig, [b"later"])
    assert message.timestamp == began

    start = asyncio.get_running_loop().time()
    for tier in 512, 8, 64:
        await worker.assignment.delay(message, FAILED, tier)
    await asyncio.sleep(600)
    assert [arrival - start for arrival in worker.arrivals[1:]] == pytest.approx([8, 64, 512], abs=0.002)


@virtual
@in_memory
async def test_an_idle_worker_keeps_no_timer_and_no_task(rig):
    tasks = asyncio.all_tasks()
    worker, _ = await holding(rig, numbered(3), settle=True)
    await asyncio.sleep(1)
    assert [timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()] == []
    assert asyncio.all_tasks() == tasks
    assert worker.assignment.lease == math.inf


@virtual
@in_memory
async def test_a_crash_suspects_only_held_messages_with_nothing_stored(rig):
    worker, (held, remembered, aside, done) = await holding(rig, numbered(4))
    await worker.assignment.remember(remembered, FAILED)
    await worker.open_lane(b"lane", [aside])
    worker.settle(done)
    worker.broker.crash()

    assert (worker.revocations, worker.assignment.lease, worker.broker.connected) == ([], -math.inf, False)
    worker.settle(held)
    with pytest.raises(BrokerError, match="not connected"):
        await worker.broker.publish("s", b"", None, [])
    again = await (await successor(worker)).drain()
    assert [(m.body, m.history) for m in again] == [(b"0", SUSPECTED), (b"1", FAILED), (b"2", None)]


@virtual
@in_memory
async def test_a_crash_during_a_revocation_does_not_hold_up_the_group(rig):
    source = await rig.source(partitions=2)
    await rig.produce(source, numbered(4))
    first = await Worker.start(rig, source)
    first.on_revoke = lambda assignment: asyncio.Event().wait()
    await first.received(4)
    second = await Worker.start(rig, source)
    await first.until(lambda: first.revocations)
    assert await second.subscription.backlog() == 2

    await first.crash()
    assert sorted(bodies(await second.received(4))) == numbered(4)


@virtual
@in_memory
async def test_little_room_starves_no_partition_and_no_copy(rig):
    source = await rig.source(partitions=3)
    await rig.produce(source, numbered(300))
    worker = await Worker.start(rig, source, read_ahead=1, capacity=20)
    (first,) = await worker.received(1)
    await worker.assignment.delay(first, FAILED, 0)
    worker.settles = True
    worker.settle(first)

    later = (await worker.received(20))[1:]
    assert {message.id.split(":")[1] for message in later} == {"0", "1", "2"}
    assert FAILED in [message.history for message in later]


@virtual
@in_memory
async def test_a_replay_can_read_another_source(rig):
    source, backlog = await rig.source(), await rig.source(partitions=2)
    await rig.produce(backlog, numbered(2))
    worker = await Worker.start(rig, Source(source, replay=Replay("r", queue=backlog)))
    for message in await worker.received(2):
        await worker.assignment.park(message, FAILED)
    async with worker.broker.parking(source) as parking:
        await parking.redrive([each async for each in parking])
    assert sorted(bodies(await (await Worker.start(rig, source)).received(2))) == numbered(2)


async def test_listening_ends_with_its_own_connection():
    memory = Memory()
    twin = memory.twin()
    await memory.connect("g")
    await twin.connect("g")
    closing, staying = memory.listen(), twin.listen()
    assert await anext(closing) == await anext(staying) == ("", None)

    await memory.close()
    await twin.broadcast("k", b"v", keep=False)
    assert [item async for item in closing] == []
    assert await anext(staying) == ("k", b"v")
    await staying.aclose()
