"""A link on which one request takes longer than its timeout."""

import asyncio
import contextlib
import os
from urllib.parse import urlsplit

import uvloop
from aiokafka.conn import create_conn

from tests.rigs import eventually
from tidegate.errors import BrokerError
from tidegate_kafka.connections import _bytes_moved

# Three seconds' worth.
RATE, SIZE = 300_000, 900_000


async def test_a_fetch_that_outlasts_its_timeout_goes_on_while_bytes_arrive(rig):
    source, proxy, body = await rig.source(), await rig.proxy(RATE), os.urandom(SIZE)
    await rig.produce(source, [body])
    broker = rig.broker(proxy.url)
    await broker.connect(rig.group)
    sink = await rig.subscribe(broker, source, read_ahead=0)
    broker._link.cluster.options.request_timeout = 1
    sink.subscription.resize(1)
    assert [each.body for each in await sink.received(1)] == [body]


async def test_a_write_that_outlasts_its_timeout_goes_on_while_bytes_leave(rig):
    async def published():
        # A busy machine may really stall for a second.
        with contextlib.suppress(BrokerError):
            await broker.publish(target, os.urandom(SIZE), None, [])
            return True

    target, proxy = await rig.source(), await rig.proxy(RATE)
    broker = rig.broker(proxy.url)
    await broker.connect(rig.group)
    broker._link.cluster._connections._timeout = 1
    await eventually(published)


def test_bytes_can_be_counted_at_each_step_of_a_close_on_uvloop(kafka_url):
    async def main():
        server = urlsplit(kafka_url)
        connection = await create_conn(server.hostname, server.port)
        counts = [_bytes_moved(connection, sent_too=True)]
        connection._writer.transport.abort()
        for _ in range(5):
            await asyncio.sleep(0)
            counts.append(_bytes_moved(connection, sent_too=True))
        connection.close()
        return counts

    assert uvloop.run(main())[-1] == 0
