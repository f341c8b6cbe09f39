"""A client quota. A broker measures it over 11 s, so this is slow."""

import asyncio
import os
import struct
from urllib.parse import urlsplit

import pytest

from tests.brokers import NativeKafka
from tests.brokers.ports import HOST
from tests.contract.support import REJECTED, holding, parked
from tests.rigs import eventually

from .support import bounds, start

pytestmark = [pytest.mark.kafka, pytest.mark.soak]


@pytest.fixture(scope="module")
def kafka_url():
    with NativeKafka() as broker:
        yield broker.url


async def limit(rig, client, rate, kind="consumer_byte_rate"):
    """AlterClientQuotas, which aiokafka lacks."""

    def text(value):
        return len(value).to_bytes(2) + value.encode()

    request = struct.pack(">hhihii", 49, 0, 0, 0, 1, 1) + text("client-id") + text(client)
    request += (1).to_bytes(4) + text(kind) + struct.pack(">d??", rate, False, False)
    reader, writer = await asyncio.open_connection(HOST, urlsplit(rig.url).port)
    writer.write(len(request).to_bytes(4) + request)
    reply = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
    writer.close()
    assert reply[12:14] == bytes(2)


async def test_parking_is_read_through_a_quota(rig):
    await limit(rig, "operator", 50_000)
    worker, messages = await holding(rig, [os.urandom(100_000) for _ in range(7)])
    for message in messages:
        await worker.assignment.park(message, REJECTED)
    operator = rig.broker(f"{rig.url}?client_id=operator")
    await operator.connect(rig.group)
    assert len(await parked(operator, worker.source)) == 7


async def test_a_worker_says_that_a_quota_holds_it_back(rig, caplog):
    await limit(rig, "slow", 50_000)
    source = await rig.source()
    await rig.produce(source, [os.urandom(900_000)])
    await start(rig, source, "client_id=slow")
    await eventually(lambda: "holds back the fetches of 'slow' by a quota" in caplog.text)


async def test_writes_wait_for_a_quota_and_are_stored_once(rig, caplog):
    await limit(rig, "writer", 10_000, "producer_byte_rate")
    source = await rig.source()
    broker = rig.broker(f"{rig.url}?client_id=writer&request_timeout=2")
    await broker.connect(rig.group)
    for body in bytes(150_000), b"second":
        await broker.publish(source, body, None, [])
    assert await bounds(rig, source) == (0, 2)
    assert "holds back the writes of 'writer' by a quota" in caplog.text
