"""Odd records, codecs and transactions, there and back through the side topics."""

import asyncio
import os
import random
import time
import tracemalloc

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import RecordsToDelete

from tests.contract.support import FAILED, REJECTED, bodies, look, numbered, parked, quiet
from tests.rigs import Record, RecordingSink
from tidegate.errors import BrokerError
from tidegate.reasons import Reason
from tidegate_kafka import reader

from .support import commits_reach, consumer, overwrite, put, put_unreadable, side, start

CODECS = ["gzip", "snappy", "lz4", "zstd"]


def producer(rig, **options):
    return AIOKafkaProducer(
        bootstrap_servers=rig.url.removeprefix("kafka://"), retry_backoff_ms=20, **options
    )


async def test_nulls_and_odd_headers_survive_delay_parking_and_redrive(rig):
    source = await rig.source()
    odd = [("tenant", b"\xff\xfe"), ("none", None), ("empty", b""), ("tenant", b"again"), ("", b"nameless")]
    sent = [(b"k", None, []), (b"k", b"", []), (None, b"v", odd), (b"", b"v", []), (None, None, [])]
    sink = await start(rig, source)
    for key, body, headers in sent:
        await sink.broker.publish(source, body, key, headers)
    first = await sink.received(5)
    assert [(each.key, each.body, list(each.headers)) for each in first] == sent

    await asyncio.gather(*(sink.assignment.delay(message, FAILED, 0) for message in first))
    delayed = (await sink.received(10))[5:]
    await asyncio.gather(*(sink.assignment.park(message, REJECTED) for message in delayed))
    async with sink.broker.parking(source) as parking:
        await parking.redrive([each async for each in parking])
    redriven = (await sink.received(15))[10:]
    assert list(map(look, first)) == list(map(look, delayed)) == list(map(look, redriven))
    assert [(each.partition, each.offset, each.history) for each in redriven] == [
        (0, n, None) for n in range(5)
    ]


async def test_a_producers_own_tidegate_headers_count_for_nothing(rig):
    source = await rig.source()
    forged = [("tidegate-attempts", b"99"), ("tidegate-origin", b"other:1:2"), ("kept", b"1")]
    await rig.produce(source, [Record(b"body", headers=forged)])
    sink = await start(rig, source)
    (message,) = await sink.received(1)
    assert (message.id, message.history) == (f"{source}:0:0", None)
    await sink.assignment.delay(message, FAILED, 0)
    _, copy = await sink.received(2)
    assert (copy.id, copy.history, copy.headers) == (message.id, FAILED, [("kept", b"1")])


async def test_every_codec_arrives_from_the_producer_or_the_topic(rig):
    plain = await rig.source()
    sink = await start(rig, plain)
    for codec in CODECS:
        async with producer(rig, compression_type=codec) as packer:
            await packer.send_and_wait(plain, codec.encode() * 100)
    assert bodies(await sink.received(4)) == [codec.encode() * 100 for codec in CODECS]
    for codec in CODECS:
        source = await rig.source(config={"compression.type": codec})
        await rig.produce(source, numbered(3))
        assert bodies(await (await rig.subscribe(sink.broker, source)).received(3)) == numbered(3)


async def test_headers_level_off_and_the_largest_record_is_parked(rig):
    source = await rig.source()
    body = os.urandom(1_048_588 - 200)
    sink = await start(rig, source)
    await sink.broker.publish(source, body, None, [])
    await sink.broker.publish(source, b"small", None, [])
    large, message = await sink.received(2)
    history = REJECTED._replace(error="é" * 100_000)
    for hop in range(100):
        await sink.assignment.delay(message, history._replace(attempts=100 + hop), 0)
        message = (await sink.received(3 + hop))[-1]
    async with consumer(rig, side(rig, source, "delay"), auto_offset_reset="earliest") as outsider:
        copies = [await outsider.getone() for _ in range(100)]
    (size,) = {sum(len(name) + len(value) for name, value in copy.headers) for copy in copies}
    assert size < 1000

    await sink.assignment.park(large, history)
    assert [each.message.body for each in await parked(sink.broker, source)] == [body]


async def test_a_record_that_fitted_only_compressed_is_copied(rig):
    source = await rig.source()
    async with producer(rig, compression_type="gzip", max_request_size=6_000_000) as packer:
        await packer.send_and_wait(source, bytes(5_000_000))
    sink = await start(rig, source)
    (message,) = await sink.received(1)
    await sink.assignment.delay(message, FAILED, 0)
    assert [len(body) for body in bodies(await sink.received(2))] == [5_000_000] * 2


async def test_a_delivered_batch_does_not_stay_unpacked(rig):
    class Forgetful(RecordingSink):
        def deliver(self, messages, lane=None):
            self.messages += [None] * len(messages)

    partitions, size = 8, 2 << 20
    source = await rig.source(partitions)
    async with producer(rig, compression_type="gzip", max_request_size=2 * size) as packer:
        for partition in [*range(partitions)] * 2:
            await packer.send_and_wait(source, bytes(size), partition=partition)
    sink = await start(rig, source, sink=Forgetful(capacity=0))
    intake = (await sink.owning()).intake
    await sink.until(lambda: sum(not each.empty for each in intake.readers) == partitions)
    tracemalloc.start()
    try:
        sink.capacity = partitions
        sink.subscription.refill()
        await sink.received(partitions)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < size


async def test_only_a_partition_of_large_records_takes_more_of_a_fetch(rig):
    source = await rig.source(8)
    for partition, size in enumerate([100, 50_000, 500_000]):
        await put(rig, source, partition, [bytes(size)])
    sink = await start(rig, source, settle=True)
    await sink.received(3)
    intake = (await sink.owning()).intake
    readers = {each.partition: each for each in intake.readers}
    small, large, huge, idle = (readers[source, number] for number in range(4))
    assert idle.size == small.size < large.size < huge.size == intake.budget
    await put(rig, source, 1, numbered(1))
    await sink.received(4)
    assert large.size == small.size


async def test_a_record_that_no_request_can_hold_is_refused_by_its_size(rig):
    source, broker = await rig.source(), await rig.connect()
    with pytest.raises(BrokerError, match="over 100 MiB"):
        await broker.publish(source, bytes(101 << 20), key=None, headers=())


async def test_one_refused_copy_fails_alone(rig):
    source = await rig.source()
    keep = {"retention.ms": "-1", "retention.bytes": "-1"}
    await rig.source(name=side(rig, source, "parked"), config={**keep, "max.message.bytes": "2000"})
    await rig.produce(source, [random.Random(0).randbytes(5000), *numbered(30)])
    sink = await start(rig, source)
    parks = [sink.assignment.park(message, REJECTED) for message in await sink.received(31)]
    refused, *rest = await asyncio.gather(*parks, return_exceptions=True)
    assert isinstance(refused, BrokerError)
    assert "MESSAGE_SIZE_TOO_LARGE" in str(refused)
    assert rest == [None] * 30
    assert [each.message.body for each in await parked(sink.broker, source)] == numbered(30)


async def test_a_redrive_resolves_all_but_the_copy_that_is_refused(rig):
    source = await rig.source()
    keep = {"retention.ms": "-1", "retention.bytes": "-1"}
    await rig.source(5, side(rig, source, "delay"), config={**keep, "max.message.bytes": "2000"})
    large, small = random.Random(0).randbytes(5000), numbered(30)
    await rig.produce(source, [*small[:10], large, *small[10:]])
    sink = await start(rig, source)
    await asyncio.gather(*(sink.assignment.park(message, REJECTED) for message in await sink.received(31)))
    async with sink.broker.parking(source) as parking:
        with pytest.raises(BrokerError, match="MESSAGE_SIZE_TOO_LARGE"):
            await parking.redrive([each async for each in parking])
    assert bodies((await sink.received(61))[31:]) == small
    assert [each.message.body for each in await parked(sink.broker, source)] == [large]


async def test_only_committed_transactions_arrive_and_their_markers_are_passed(rig):
    source = await rig.source()
    sink = await start(rig, source, settle=True)
    async with producer(rig, transactional_id=rig.name()) as writer:
        for body, end in (b"aborted", writer.abort_transaction), (b"committed", writer.commit_transaction):
            await writer.begin_transaction()
            await writer.send_and_wait(source, body)
            await quiet()
            assert sink.bodies == []
            await end()
    await commits_reach(rig, source, 4)
    assert sink.bodies == [b"committed"]
    assert await sink.subscription.backlog() == 0


async def test_an_unreadable_batch_stops_its_own_partition_only(rig):
    source = await rig.source(partitions=2)
    await put(rig, source, 1, numbered(5))
    await put_unreadable(rig, source)
    await put(rig, source, 0, [b"next batch"])

    sink = await start(rig, source, settle=True)
    await sink.until(lambda: Reason.UNREADABLE in sink.troubles)
    assert "offsets 1 to 2 of partition 0" in sink.troubles[Reason.UNREADABLE]
    assert "reset this partition to 3" in sink.troubles[Reason.UNREADABLE]
    await put(rig, source, 1, [b"later"])
    await sink.saw(b"later")
    assert sorted(sink.bodies) == [*numbered(5), b"before", b"later"]
    await commits_reach(rig, source, 1)

    await sink.broker.close()
    await overwrite(rig, source, 3)
    assert bodies(await (await start(rig, source)).received(1)) == [b"next batch"]


async def test_an_unreadable_batch_that_filled_the_buffer_holds_up_no_neighbour(rig):
    source = await rig.source(partitions=4)
    # The long poll of a side topic would wake the fetcher by chance, so another worker has those.
    first = await start(rig, source)
    await first.owning()
    sink = await start(rig, source, settle=True, capacity=0)
    bad, good = (partition.number for partition in (await sink.owning()).share.topic_ids)
    intake = sink.assignment.intake
    for body in numbered(5):
        await put(rig, source, bad, [body])
    await put_unreadable(rig, source, bad)
    await put(rig, source, bad, [bytes(10_000)] * 200)
    await sink.until(lambda: intake.buffered >= intake.budget + 1000)
    buffered = intake.buffered
    await put(rig, source, good, [b"buffered"])
    await sink.until(lambda: intake.buffered > buffered)
    await put(rig, source, good, [b"buffered too"])
    await quiet()
    await put(rig, source, good, [b"behind"])
    await sink.subscription.backlog()

    for sink.capacity in (7, 100):
        sink.subscription.refill()
        await asyncio.sleep(0.6)
    assert Reason.UNREADABLE in sink.troubles
    await put(rig, source, good, [b"later"])
    await sink.until(lambda: b"later" in sink.bodies, timeout=reader._UNREADABLE_RETRY / 3)


@pytest.mark.parametrize("again", ["recall", "restart"])
async def test_reading_again_unpacks_no_finished_batch(rig, again):
    source = await rig.source()
    large = 20 << 20
    async with producer(rig, compression_type="zstd", max_request_size=2 * large) as packer:
        for body in (b"first", bytes(large), b"last"):
            await packer.send_and_wait(source, body)
    sink = await start(rig, source)
    first, finished, last = await sink.received(3)
    sink.settle(finished)

    tracemalloc.start()
    try:
        if again == "recall":
            assert sink.assignment.set_aside(b"lane", [first, last])
            sink.assignment.recall(b"lane", 2)
            await sink.received(5)
        else:
            await sink.broker.close()
            sink = await start(rig, source)
            await sink.received(2)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (sink.bodies[-2:], sink.lost) == ([b"first", b"last"], 0)
    assert peak < large


async def test_an_unreadable_batch_of_a_side_topic_is_passed_by_deleting_it(rig, monkeypatch):
    monkeypatch.setattr(reader, "_UNREADABLE_RETRY", 0.1)
    source = await rig.source()
    sink = await start(rig, source, settle=True)
    await sink.owning()
    delay = side(rig, source, "delay")
    await put_unreadable(rig, delay)
    await put(rig, delay, 0, [b"next batch"])
    await sink.until(lambda: Reason.UNREADABLE in sink.troubles)
    assert "delete its records before 3" in sink.troubles[Reason.UNREADABLE]
    await commits_reach(rig, delay, 1)

    await rig.admin.delete_records({TopicPartition(delay, 0): RecordsToDelete(before_offset=3)})
    await sink.saw(b"next batch")
    assert (sink.bodies, sink.lost, sink.troubles) == ([b"before", b"next batch"], 2, {})


async def test_what_retention_takes_is_counted(rig):
    source = await rig.source()
    await rig.produce(source, numbered(10))
    sink = await start(rig, source)
    messages = await sink.received(10)
    sink.subscription.resize(0)
    sink.settle(*messages[:4])
    assert sink.assignment.set_aside(b"lane", messages[4:])
    await rig.produce(source, numbered(10, b"unread"))
    await rig.admin.delete_records({TopicPartition(source, 0): RecordsToDelete(before_offset=17)})

    sink.settles = True
    sink.assignment.recall(b"lane", 2)
    sink.subscription.resize(100)
    await commits_reach(rig, source, 20)
    assert sink.lost == 6 + 7
    assert sink.bodies[10:] == [b"unread7", b"unread8", b"unread9"]
    assert not sink.assignment.lanes


async def test_a_copy_from_a_fast_clock_waits_no_longer_than_its_tier(rig):
    source = await rig.source()
    sink = await start(rig, source)
    await sink.owning()
    delay = side(rig, source, "delay")
    sent = asyncio.get_running_loop().time()
    ahead = round((time.time() + 300) * 1000)
    await rig.producer.send_and_wait(delay, b"copy", partition=1, timestamp_ms=ahead)
    await sink.received(1)
    assert sink.arrivals[0] - sent >= 0.99
