"""Topics that are deleted, recreated, unsafe or in need of trimming."""

import asyncio
import time

import pytest

from tests.contract.support import FAILED, REJECTED, bodies, numbered, parked, quiet
from tests.rigs import eventually
from tidegate.broker import Replay, Source
from tidegate.errors import BrokerError, ConfigError
from tidegate.reasons import Reason
from tidegate_kafka import subscription, topology

from .support import bounds, configure, side, start


@pytest.mark.parametrize("noticed", [True, False], ids=["noticed", "unnoticed"])
async def test_a_recreated_source_is_read_from_its_start_and_its_neighbour_never_stops(rig, noticed):
    source, neighbour = await rig.source(), await rig.source()
    sink = await start(rig, source, "start_from=latest", settle=True)
    other = await rig.subscribe(sink.broker, neighbour)
    outsider = await rig.connect(rig.new_group())
    # The rig's producer would create the deleted topic by looking for it.
    await asyncio.gather(*(outsider.publish(source, body, None, []) for body in numbered(5, b"old")))
    await sink.received(5)
    await other.owning()
    if not noticed:
        sink.subscription.resize(0)

    await rig.delete(source)
    if noticed:
        await sink.until(lambda: Reason.MISSING_SOURCE in sink.troubles)
    await rig.produce(neighbour, [b"meanwhile"])
    await other.saw(b"meanwhile")
    await rig.source(name=source)
    await asyncio.gather(*(outsider.publish(source, body, None, []) for body in numbered(8)))
    sink.subscription.resize(100)
    await sink.until(lambda: sink.bodies[-8:] == numbered(8), "all of the new topic")
    assert (other.revocations, sink.troubles) == ([], {})


async def test_a_deleted_parking_topic_is_made_again_and_old_purges_hide_nothing(rig, caplog):
    source = await rig.source()
    await rig.produce(source, numbered(4))
    sink = await start(rig, source)
    messages = await sink.received(4)
    for message in messages[:2]:
        await sink.assignment.park(message, REJECTED)
    async with sink.broker.parking(source) as parking:
        await parking.purge([each async for each in parking][1:])
    await rig.admin.delete_topics([side(rig, source, "parked")])

    async def gone():
        try:
            return not await parked(sink.broker, source)
        except BrokerError:  # It went during the read.
            return False

    async def park(message):
        try:
            await sink.assignment.park(message, REJECTED)
        except BrokerError:
            return False
        return True

    await eventually(gone)
    await eventually(lambda: park(messages[2]))
    await sink.assignment.park(messages[3], REJECTED)
    assert [each.message.body for each in await parked(sink.broker, source)] == [b"2", b"3"]
    assert sink.revocations == []
    assert caplog.text.count("was deleted and has been made again") == 1


async def test_a_side_topic_that_would_expire_messages_is_refused_at_the_start(rig):
    source = await rig.source()
    delay = await rig.source(name=side(rig, source, "delay"))
    broker = await rig.connect()
    needs = "retention.ms=-1, max.message.bytes=1052684, 5 partitions"
    assert (delay, "unsafe", needs) in await broker.inspect(Source(source))
    with pytest.raises(BrokerError, match=r"needs retention\.ms=-1, 5 partitions"):
        await rig.subscribe(broker, source)


async def test_a_side_topic_too_small_for_the_sources_records_is_listed(rig):
    source = await rig.source(config={"max.message.bytes": "5000000"})
    parking = side(rig, source, "parked")
    await rig.source(name=parking, config={"retention.ms": "-1", "max.message.bytes": "5000000"})
    broker = await rig.connect()
    needs = {name: needs for name, _, needs in await broker.inspect(Source(source))}
    assert needs[side(rig, source, "delay")].endswith("max.message.bytes=5004096")

    await rig.subscribe(broker, source)
    amiss = [each for each in await broker.inspect(Source(source)) if each.status != "ok"]
    assert amiss == [(parking, "unsafe", "max.message.bytes=5004096")]


async def test_a_side_topic_that_turns_unsafe_takes_no_copies_until_it_is_mended(rig, monkeypatch):
    monkeypatch.setattr(topology, "_CHECK_EVERY", 0.1)
    source = await rig.source()
    await rig.produce(source, [b"body"])
    sink = await start(rig, source)
    (message,) = await sink.received(1)
    await configure(rig, side(rig, source, "parked"), {"retention.ms": "60000"})
    await sink.until(lambda: Reason.COPY_REFUSED in sink.troubles)
    with pytest.raises(BrokerError, match=r"needs retention\.ms=-1"):
        await sink.assignment.park(message, REJECTED)
    await sink.assignment.delay(message, FAILED, 512)

    await configure(rig, side(rig, source, "parked"), {"retention.ms": "-1"})
    await sink.until(lambda: not sink.troubles)
    await sink.assignment.park(message, REJECTED)


async def test_a_check_that_is_cancelled_vouches_for_no_topic(rig):
    source = await rig.source()
    parking = await rig.source(name=side(rig, source, "parked"), config={"retention.ms": "60000"})
    link = (await rig.connect())._link
    await link.cluster.refresh([parking])
    topics = topology.Topology(link.cluster, link.producer, Source(source), rig.group)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await topics.check_copy(parking)
    with pytest.raises(BrokerError, match=r"needs retention\.ms=-1"):
        await topics.check_copy(parking)


async def test_only_finished_copies_are_trimmed(rig, monkeypatch):
    monkeypatch.setattr(subscription, "TRIM_EVERY", 0.1)
    source = await rig.source()
    await rig.produce(source, numbered(4))
    sink = await start(rig, source)
    for message in await sink.received(4):
        await sink.assignment.delay(message, FAILED, 0)
        await sink.assignment.park(message, REJECTED)
    copies = (await sink.received(8))[4:]
    sink.settle(copies[0], copies[1], copies[3])

    async def trimmed():
        return await bounds(rig, side(rig, source, "delay")) == (2, 4)

    await eventually(trimmed)
    assert await bounds(rig, source) == (0, 4)

    async with sink.broker.parking(source) as one, sink.broker.parking(source) as another:
        found = [each async for each in one]
        await one.purge([found[0]])
        await another.purge([found[2]])
    assert await bounds(rig, side(rig, source, "parked")) == (1, 4)
    assert [each.message.body for each in await parked(sink.broker, source)] == [b"1", b"3"]


async def test_publishing_creates_no_topic_and_picks_the_usual_partition(rig):
    broker = await rig.connect()
    name = rig.name()
    with pytest.raises(BrokerError, match="does not exist"):
        await broker.publish(name, b"body", None, [])
    assert not await rig.exists(name)

    await rig.source(partitions=7, name=name)
    for key in numbered(10):
        await broker.publish(name, b"ours", key, [])
        await rig.producer.send_and_wait(name, b"theirs", key)
    messages = await (await rig.subscribe(broker, name)).received(20)
    assert len({(each.key, each.partition) for each in messages}) == 10


async def test_a_replay_that_cannot_be_read_says_why(rig):
    source = await rig.source()
    broker = await rig.connect()
    for body in numbered(2):
        await broker.publish(source, body, None, [])
    for replay, cause in [
        (Replay("a", offsets={5: range(9)}), "has no partition 5"),
        (Replay("b", queue="backlog"), "not a queue"),
        (Replay("c d"), "the name of a replay"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            await rig.subscribe(broker, Source(source, replay=replay))

    sink = await rig.subscribe(broker, Source(source, replay=Replay("fix")))
    assert bodies(await sink.received(2)) == numbered(2)
    await sink.subscription.close()
    await rig.delete(source)
    with pytest.raises(BrokerError, match="does not exist"):
        await rig.subscribe(broker, Source(source, replay=Replay("fix")))
    await rig.source(name=source)
    with pytest.raises(BrokerError, match="is newer than the replay"):
        await rig.subscribe(broker, Source(source, replay=Replay("fix")))


async def test_a_replay_whose_source_is_recreated_says_so_and_does_not_look_complete(rig):
    source = await rig.source()
    broker = await rig.connect()
    for body in numbered(5):
        await broker.publish(source, body, None, [])
    sink = await rig.subscribe(broker, Source(source, replay=Replay("fix")), read_ahead=1)
    await sink.received(1)
    await rig.delete(source)
    await rig.source(name=source)

    await sink.until(lambda: "is newer than the replay" in sink.troubles.get(Reason.MISSING_SOURCE, ""))
    await sink.until(lambda: sink.assignment is None)
    await quiet()
    assert await sink.subscription.backlog() > 0


async def test_a_source_that_is_deleted_under_running_work_is_only_reported_as_missing(rig):
    source = await rig.source()
    broker = await rig.connect()
    await broker.publish(source, b"body", None, [])
    sink = await rig.subscribe(broker, source)
    (message,) = await sink.received(1)
    reasons = set()

    async def drain(assignment):
        assignment.settle(message)
        await eventually(lambda: assignment.checkpoints[0].error)
        await quiet()
        reasons.update(sink.troubles)

    sink.on_revoke = drain
    await rig.delete(source)
    await sink.until(lambda: sink.assignment is None)
    assert reasons == {Reason.MISSING_SOURCE}


async def test_a_worker_whose_clock_is_a_year_ahead_can_store_everything(rig, monkeypatch):
    source = await rig.source()
    await rig.produce(source, numbered(2))
    sink = await start(rig, source)
    first, second = await sink.received(2)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 365 * 86400)
    await sink.assignment.delay(first, FAILED, 0)
    await sink.assignment.park(second, REJECTED)
    await sink.broker.broadcast("order", b"", keep=True)
    async with sink.broker.parking(source) as parking:
        await parking.purge([each async for each in parking])
    assert (await sink.received(3))[2].body == first.body
