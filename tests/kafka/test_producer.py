"""Publishing."""

import asyncio

import pytest

from tidegate.errors import BrokerError
from tidegate_kafka import producer
from tidegate_kafka.protocol import Partition

from .support import bounds


async def test_a_batch_that_cannot_be_built_fails_and_holds_up_no_later_one(rig, monkeypatch):
    def fail(_):
        raise MemoryError("payload")

    source = await rig.source()
    broker = await rig.connect()
    async with asyncio.timeout(10):
        with monkeypatch.context() as patch:
            patch.setattr(producer._Queue, "build", fail)
            with pytest.raises(BrokerError, match=r"raised MemoryError$"):
                await broker.publish(source, b"first", None, [])
        await broker.publish(source, b"second", None, [])
    assert await bounds(rig, source) == (0, 1)


async def test_records_written_together_get_their_own_offsets_across_batches(rig):
    source = await rig.source()
    link = (await rig.connect())._link
    await link.cluster.refresh([source])
    records = [(None, bytes(producer._BATCH_BYTES // 4), [])] * 5
    writes = [link.producer.write_all(Partition(source, 0), records) for _ in range(2)]
    assert await asyncio.gather(*writes) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


async def test_keyless_records_that_come_one_by_one_reach_every_partition(rig):
    source = await rig.source(partitions=2)
    broker = await rig.connect()
    await broker.publish(source, b"first", None, [])
    before = [await bounds(rig, source, partition) for partition in (0, 1)]
    for _ in range(40):
        await broker.publish(source, b"body", None, [])
        await asyncio.sleep(0.001)
    for partition in 0, 1:
        assert await bounds(rig, source, partition) > before[partition]


async def test_idle_targets_are_forgotten_unless_they_are_read(rig, monkeypatch):
    idle, read, busy, missing = await rig.source(), await rig.source(), await rig.source(), rig.name()
    broker = await rig.connect()
    await rig.subscribe(broker, read)
    for topic in idle, read:
        await broker.publish(topic, b"body", None, [])
    with pytest.raises(BrokerError, match="does not exist"):
        await broker.publish(missing, b"body", None, [])

    monkeypatch.setattr("tidegate_kafka.targets._IDLE", 0)
    await broker.publish(busy, b"body", None, [])
    cluster = broker._link.cluster
    assert {idle, read, busy, missing} & {*cluster.watched, *cluster.topics, *cluster.errors} == {read, busy}
    await broker.publish(idle, b"again", None, [])
