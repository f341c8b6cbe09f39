"""Messages that AMQP allows, and that clients or the broker tend to trip on."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pika import BasicProperties

from tests.contract.support import FAILED, REJECTED, Worker, bodies, holding, look, parked, successor
from tests.contract.test_copies import round_trip
from tests.rigs import Record
from tidegate.broker import Source
from tidegate.errors import BrokerError
from tidegate.reasons import Reason
from tidegate_rabbitmq.properties import encode_entries, persistent

from .support import on_both, on_classic, on_quorum, send_raw, side, worker_at


def whole(message):
    return look(message), message.exchange, message.routing_key, vars(message.properties)


@on_both
async def test_properties_survive_every_hop_and_the_broker_acts_on_none(rig):
    source, bystander = await rig.source(), await rig.source()
    worker = await Worker.start(rig, source)
    headers = {
        "CC": [bystander],
        "nested": {"list": [1, "two", b"\xff", None, True], "exact": 1798907487.123},
        "price": Decimal("1.50"),
        "when": datetime(2020, 1, 1, tzinfo=UTC),
    }
    properties = BasicProperties(
        content_type="text/plain",
        headers=headers,
        priority=3,
        reply_to="me",
        expiration="700",
        message_id="m1",
        timestamp=1_700_000_000,
        user_id="guest",
    )
    await worker.owning()
    await send_raw(rig.url, source, "orders.paid", (properties, b"body"))
    (original,) = await worker.received(1)
    assert (original.exchange, original.routing_key, original.key) == (source, "orders.paid", b"orders.paid")
    assert vars(original.properties) == vars(properties)

    await worker.assignment.park(original, REJECTED._replace(error="x" * 1_000_000))
    await worker.assignment.delay(original, FAILED, 1)
    delayed = (await worker.received(2))[1]
    assert worker.arrivals[1] - worker.arrivals[0] > 0.99
    async with worker.broker.parking(source) as parking:
        (found,) = [each async for each in parking]
        await parking.purge([found])
    for copy in found.message, delayed, *await round_trip(worker, delayed):
        assert whole(copy) == whole(original)
    assert await rig.unsettled(bystander) == 0


def nested(depth):
    table = b""
    for _ in range(depth):
        table = b"\x01zF" + len(table).to_bytes(4) + table
    return table


@on_both
async def test_odd_messages_are_delivered_and_copied(rig):
    source = await rig.source()
    fine = encode_entries([("fine", b"1")])
    odd = {
        b"micros": BasicProperties(timestamp=1_700_000_000_000_000),
        b"id": BasicProperties(message_id=b"\xff\xfe", headers={b"\xff": 1}),
        b"deep": persistent(fine + nested(50)),
        b"crowded": BasicProperties(headers={"large": "x" * 130_900}),
        b"": BasicProperties(),
        bytes(300_000): BasicProperties(),
    }
    await send_raw(rig.url, source, b"\xff", *((properties, body) for body, properties in odd.items()))
    worker = await Worker.start(rig, source)
    messages = await worker.received(len(odd))
    micros, bad_id, deep, *_ = messages
    assert bodies(messages) == list(odd)
    assert (micros.timestamp, micros.key) == (1_700_000_000, b"\xff")
    assert (bad_id.id, deep.header("fine")) == ("\\xff\\xfe", b"1")
    for message in messages:
        assert [whole(copy) for copy in await round_trip(worker, message)] == [whole(message)] * 4
    assert worker.revocations == []


@on_classic
async def test_a_producer_cannot_forge_a_history(rig):
    _, (message,) = await holding(rig, [Record(b"x", b"k", [*FAILED.to_headers(), ("mine", b"1")])])
    assert (message.history, message.headers) == (None, [("mine", b"1")])


@on_classic
async def test_a_foreign_message_in_a_side_queue_is_handled_as_it_is(rig):
    worker, _ = await holding(rig, [b"first"])
    for purpose in "retry", "parked", "lane-0", "state":
        await worker.broker.publish(side(rig, worker.source, purpose), purpose.encode(), None, [])
    await worker.saw(b"retry")
    assert bodies(each.message for each in await parked(worker.broker, worker.source)) == [b"parked"]
    await worker.stop()
    await (await successor(worker)).saw(b"lane-0")


@on_classic
async def test_publishing_to_an_exchange_and_to_nowhere(rig):
    worker, _ = await holding(rig, [b"first"])
    publish, missing = worker.broker.publish, rig.name()
    outcomes = await asyncio.gather(
        publish(missing, b"1", b"secret", []),
        publish(f"exchange:{missing}", b"2", b"secret", []),
        publish("exchange:amq.direct", b"3", f"secret-{missing}".encode(), []),
        publish(f"exchange:{worker.source}", b"4", b"secret" * 50, []),
        publish(worker.source, b"5", None, [("large", b"secret" * 30_000)]),
        publish(f"exchange:{worker.source}", b"routed", b"eu.paid", []),
        return_exceptions=True,
    )
    assert [isinstance(outcome, BrokerError) for outcome in outcomes] == [True] * 5 + [False]
    assert missing in str(outcomes[0])
    assert missing in str(outcomes[1])
    assert "secret" not in str(outcomes)
    message = await worker.saw(b"routed")
    assert (message.routing_key, message.key, message.properties.delivery_mode) == ("eu.paid", b"eu.paid", 2)
    assert message.id
    assert message.timestamp
    assert worker.revocations == []


@on_classic
async def test_a_full_queue_refuses_a_publish(rig):
    full = await rig.source(arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    with pytest.raises(BrokerError, match="rejected"):
        await (await rig.connect()).publish(full, b"x", None, [])


@on_classic
async def test_deleted_side_queues_are_made_again(rig):
    worker, (rejected, delayed) = await holding(rig, [b"rejected", b"delayed"])
    await rig.delete(side(rig, worker.source, "parked"))
    await worker.assignment.park(rejected, REJECTED)
    worker.settle(rejected)
    assert bodies(each.message for each in await parked(worker.broker, worker.source)) == [b"rejected"]

    await rig.delete(side(rig, worker.source, "retry"))
    delayed = (await worker.received(3))[2]
    await worker.assignment.delay(delayed, FAILED, 0)
    assert (await worker.received(4))[3].history == FAILED


@on_quorum
async def test_a_deleted_source_is_waited_for(rig):
    worker, _ = await holding(rig, [b"old"], ordered=True)
    await rig.delete(worker.source)
    await worker.until(lambda: Reason.MISSING_SOURCE in worker.troubles, "a report")
    await rig.source(name=worker.source)
    await rig.produce(worker.source, [b"new"])
    await worker.saw(b"new")


@on_classic
async def test_a_side_queue_that_would_lose_messages_is_refused(rig):
    source, broker = await rig.source(), await rig.connect()
    name = await rig.source(name=side(rig, source, "parked"), arguments={"x-message-ttl": 1000})
    with pytest.raises(BrokerError, match=f"{name}' must be a durable queue with the arguments"):
        await rig.subscribe(broker, source)
    assert [each.name for each in await broker.inspect(Source(source)) if each.status == "unsafe"] == [name]


@on_classic
async def test_publishing_to_more_exchanges_than_there_are_channels(rig):
    source = await rig.source()
    worker = await worker_at(rig, rig.url, source, channel_max=32)
    exchanges = [rig.name("exchange") for _ in range(40)]
    async with rig.connection.channel() as channel:
        queue = await channel.get_queue(source)
        for name in exchanges:
            await queue.bind(await channel.declare_exchange(name, "fanout", auto_delete=True))

    for name in exchanges * 2:
        await worker.broker.publish(f"exchange:{name}", name.encode(), None, [])
    assert bodies(await worker.received(80)) == [name.encode() for name in exchanges * 2]
