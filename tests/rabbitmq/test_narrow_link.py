"""A link on which what is awaited comes after messages that take longer than its timeout."""

import asyncio

import pytest

from tests.contract.support import REJECTED, bodies, holding, parked, successor
from tests.rigs import eventually
from tidegate.errors import BrokerError
from tidegate_rabbitmq import channel, lock, parking, publisher, subscription
from tidegate_rabbitmq.copies import Outgoing
from tidegate_rabbitmq.properties import persistent

from .support import on_classic, worker_at

RATE = 300_000
BODY = bytes(3 * RATE)


@on_classic
async def test_a_reply_and_the_lock_are_waited_for_behind_a_message(rig, monkeypatch):
    source, proxy = await rig.source(), await rig.proxy(RATE)
    worker = await worker_at(rig, proxy.url, source)
    await worker.owning()
    link = worker.broker._connector.link
    held = lock.Lock(link, await rig.source())
    assert await held.acquire()
    before = held.channel.wire.bytes_received
    await rig.produce(source, [BODY])
    await eventually(lambda: held.channel.wire.bytes_received > before + 10_000)
    with monkeypatch.context() as patch:
        patch.setattr(channel, "_REQUEST_TIMEOUT", 1.5)
        patch.setattr(lock, "_PATIENCE", 1)
        keeping = asyncio.create_task(held.keep())
        try:
            await held.channel.call(held.channel.pika.basic_qos)
            assert not keeping.done()
        finally:
            keeping.cancel()
    assert bodies(await worker.received(1)) == [BODY]


@on_classic
async def test_a_parked_message_that_is_still_arriving_is_waited_for(rig, monkeypatch):
    monkeypatch.setattr(parking, "_SILENCE", 2)
    worker, (message,) = await holding(rig, [BODY])
    await worker.assignment.park(message, REJECTED)
    operator = rig.broker((await rig.proxy(RATE)).url)
    await operator.connect(rig.group)
    assert [each.message.body for each in await parked(operator, worker.source)] == [BODY]


@on_classic
async def test_a_look_that_renews_parked_messages_slowly_leaves_each_once(rig, monkeypatch):
    worker, messages = await holding(rig, [bytes(RATE // 10)] * 10)
    await asyncio.gather(*(worker.assignment.park(message, REJECTED) for message in messages))
    operator = rig.broker(f"{(await rig.proxy(RATE)).url}?delivery_limit=2")
    await operator.connect(rig.group)
    await parked(worker.broker, worker.source)
    async with operator.parking(worker.source):
        monkeypatch.setattr(parking, "_TURN_TIMEOUT", 0.5)
    monkeypatch.undo()
    await operator.close()
    assert len(await parked(worker.broker, worker.source)) == 10


@on_classic
async def test_copies_that_drain_slowly_from_a_buffer_keep_their_connection(rig, monkeypatch):
    target, proxy = await rig.source(), await rig.proxy()
    broker = rig.broker(proxy.url)
    await broker.connect(rig.group)
    monkeypatch.setattr(publisher, "_LATE", 0.1)
    monkeypatch.setattr(channel, "_REQUEST_TIMEOUT", 0.5)
    proxy.rate = 20_000
    await broker._connector.link.send(target, [Outgoing(persistent(), bytes(1000))] * 50)
    assert await rig.unsettled(target) == 50


@on_classic
async def test_a_stop_that_gives_up_on_the_broker_still_sends_its_acks(rig, monkeypatch):
    monkeypatch.setattr(subscription, "_CLOSE_TIMEOUT", 0.2)
    monkeypatch.setattr(subscription, "_CLOSE_TRIPS", 0)
    source, proxy = await rig.source(), await rig.proxy(RATE)
    await rig.produce(source, [b"finished", BODY])
    worker = await worker_at(rig, proxy.url, source)
    (finished,) = await worker.received(1)
    # Acks wait while the consumer is being cancelled, and the reply is behind the second message.
    worker.subscription.resize(0)
    await eventually(lambda: finished.feed._change is not None)
    worker.settle(finished)
    await worker.stop()
    assert bodies(await (await successor(worker)).drain()) == [BODY]


@on_classic
async def test_a_lost_lock_is_noticed_while_messages_keep_arriving(rig, monkeypatch):
    source, broker = await rig.source(), rig.broker((await rig.proxy(RATE)).url)
    await broker.connect(rig.group)
    link = broker._connector.link
    held = lock.Lock(link, await rig.source())
    assert await held.acquire()
    await rig.produce(source, [bytes(RATE // 10)] * 4)
    async with link.channel() as busy:
        busy.receive(lambda messages: [busy.pika.basic_nack(each.tag) for each in messages])
        await busy.consume(source, 4)
        held.channel.receive(lambda tokens: None)
        monkeypatch.setattr(lock, "_PATIENCE", 1)
        with pytest.raises(BrokerError, match="no longer gives"):
            await asyncio.wait_for(held.keep(), 20)
        busy.receive(lambda messages: None)
