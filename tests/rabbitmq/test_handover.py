"""Order, blame and the delivery limit, as a queue changes hands."""

import asyncio
import random

import pytest

from tests.contract.support import FAILED, Worker, bodies, firsts, holding, numbered, quiet, successor
from tests.rigs import Record
from tidegate.broker import Source
from tidegate.clock import running_clock
from tidegate.history import SUSPECTED

from .support import on_both, on_classic, on_quorum, worker_at

either_order = pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "unordered"])


async def hold_and_die(rig, source, count):
    """What a worker that dies early in its takeover does to the queue."""
    async with rig.connection.channel() as channel:
        queue = await channel.get_queue(source)
        return [(await queue.get()).body for _ in range(count)]


@on_quorum
async def test_the_rotation_that_a_short_lived_owner_causes_is_undone(rig):
    worker, _ = await holding(rig, numbered(40), ordered=True)
    await worker.stop()
    await rig.produce(worker.source, [b"40"])
    assert await hold_and_die(rig, worker.source, 5) == numbered(5)
    await quiet()
    assert await hold_and_die(rig, worker.source, 2) == [b"5", b"6"], "the broker no longer rotates"

    assert bodies(await (await successor(worker, ordered=True)).drain()) == numbered(41)


@on_both
async def test_order_survives_resizes_stops_and_crashes_under_load(rig):
    source, dice, done = Source(await rig.source(), ordered=True), random.Random(1), []
    sent = numbered(4000)
    await rig.produce(source.name, sent)
    while len(set(done)) < len(sent):
        worker = await Worker.start(rig, source, read_ahead=dice.choice([8, 900]), crashable=True)
        await worker.received(1)
        for _ in range(dice.randrange(20)):
            finished, worker.held = worker.held[:150], worker.held[150:]
            done += bodies(finished)
            worker.settle(*finished)
            worker.subscription.resize(dice.choice([0, 30, 200, 1000]))
            await asyncio.sleep(dice.random() / 100)
        await (worker.stop() if dice.random() < 0.5 else worker.crash())
    assert firsts(done) == sent


@on_quorum
@either_order
async def test_restarts_never_reach_the_delivery_limit(rig, ordered):
    source = Source(await rig.source(arguments={"x-delivery-limit": 4}), ordered)
    await rig.produce(source.name, numbered(10))
    for restart in range(8):
        worker = await worker_at(rig, rig.url, source, delivery_limit=4)
        messages = await worker.received(10)
        if ordered:
            assert bodies(messages) == numbered(10)
        first = next(message for message in messages if message.body == b"0")
        assert [message.history for message in messages if message is not first] == [None] * 9
        if restart:
            assert first.history == FAILED
        else:
            await worker.assignment.remember(first, FAILED)
        await worker.stop()


@on_quorum
async def test_deferrals_and_pauses_do_not_count_as_deliveries(rig):
    worker, (message, held) = await holding(rig, [b"deferred", b"held"])
    for count in range(3, 33):
        await worker.assignment.delay(message, FAILED, 0)
        worker.settle(message)
        message = (await worker.received(count))[-1]
        worker.subscription.resize(0)
        await asyncio.sleep(0.03)
        worker.subscription.resize(100)
    await worker.stop()
    assert sorted(bodies(await (await successor(worker)).received(2))) == [b"deferred", held.body]


@on_both
@either_order
async def test_a_clean_stop_excuses_one_redelivery_and_no_more(rig, ordered):
    worker, _ = await holding(rig, numbered(50), ordered=ordered)
    await worker.stop()
    worker = await successor(worker, ordered=ordered, crashable=True)
    assert {message.history for message in await worker.received(50)} == {None}
    await worker.crash()

    for _ in range(2):
        worker = await successor(worker, ordered=ordered)
        assert {message.history for message in await worker.received(50)} == {SUSPECTED}
        await worker.stop()


@on_classic
async def test_a_copy_that_a_dead_worker_held_is_suspected_too(rig):
    worker, (message,) = await holding(rig, [b"retried"], crashable=True)
    await worker.assignment.delay(message, FAILED, 0)
    await worker.received(2)
    await worker.crash()
    assert {message.history for message in await (await successor(worker)).received(2)} == {
        SUSPECTED,
        FAILED._replace(deaths=1),
    }


@on_quorum
async def test_a_running_worker_learns_what_a_dead_one_remembered(rig):
    first, (message,) = await holding(rig, [b"poison"], crashable=True)
    second = await successor(first)
    await second.owning()
    await first.assignment.remember(message, FAILED)
    await first.crash()
    assert (await second.saw(b"poison")).history == FAILED


@on_quorum
async def test_scattered_acks_survive_an_immediate_close(rig):
    worker, messages = await holding(rig, numbered(1000))
    worker.settle(*messages[1:])
    await worker.stop()
    assert bodies(await (await successor(worker)).drain()) == [b"0"]


@on_quorum
async def test_what_arrives_while_a_stop_proves_its_acks_keeps_its_order(rig):
    sent = numbered(300)
    worker, held = await holding(rig, sent[:100], ordered=True)
    channel = worker.assignment.intake.source.channel
    consume = channel.consume

    async def consume_and_produce(*arguments, **options):
        tag = await consume(*arguments, **options)
        await rig.produce(worker.source, sent[100:])
        return tag

    channel.consume = consume_and_produce
    worker.settle(*held[1:])
    await worker.stop()
    assert bodies(await (await successor(worker, ordered=True)).drain()) == [sent[0], *sent[100:]]


@on_classic
async def test_the_lease_stays_fresh_when_paused_and_ends_before_another_owner_starts(rig):
    source, proxy, now = Source(await rig.source(), ordered=True), await rig.proxy(), running_clock().now
    await rig.produce(source.name, [b"held"])
    frozen = await worker_at(rig, proxy.url, source, heartbeat=1)
    await frozen.received(1)
    assignment, first_lease = frozen.assignment, frozen.assignment.lease
    frozen.subscription.resize(0)
    await frozen.until(lambda: assignment.lease > first_lease + 1, "a renewed lease")
    standby = await Worker.start(rig, source)

    proxy.black_hole()
    await quiet()
    last_lease = assignment.lease
    await standby.received(1)
    assert max(last_lease, assignment.lease) < now()
    assert standby.arrivals[0] > last_lease
    assert frozen.revocations == [0]
    proxy.heal()


@on_quorum
async def test_what_is_held_is_given_back_before_the_consumer_timeout(rig):
    source = Source(await rig.source(), ordered=True)
    await rig.produce(source.name, [Record(body, b"k") for body in numbered(3)])
    worker = await worker_at(rig, rig.url, source, consumer_timeout="1s")
    messages = await worker.received(6)
    assert bodies(messages) == numbered(3) * 2
    assert {message.history for message in messages} == {None}
    assert 0 < worker.revocations[0] < 0.3
    assert not worker.troubles


@pytest.mark.soak
@pytest.mark.timeout(300)
@on_quorum
async def test_the_brokers_own_consumer_timeout_never_fires(rig):
    source = Source(await rig.source(arguments={"x-consumer-timeout": 60_000}), ordered=True)
    await rig.produce(source.name, numbered(3))
    worker = await worker_at(rig, rig.url, source, consumer_timeout="1m")
    # Four epochs take two minutes, and the broker checks once a minute.
    assert bodies(await worker.received(12, timeout=200)) == numbered(3) * 4
    assert min(worker.revocations) > 0


@on_quorum
async def test_a_paused_owner_takes_nothing_until_it_resumes(rig):
    worker, _ = await holding(rig, numbered(5), ordered=True)
    await worker.stop()
    worker = await successor(worker, ordered=True, read_ahead=0)
    await worker.owning()
    await quiet()
    assert await rig.unsettled(worker.source) == 5
    worker.subscription.resize(100)
    assert bodies(await worker.drain()) == numbered(5)


@on_quorum
async def test_hand_overs_of_a_stuck_source_do_not_take_more_and_more(rig):
    source = Source(await rig.source(), ordered=True)
    await rig.produce(source.name, numbered(500))
    left = []
    for _ in range(5):
        worker = await Worker.start(rig, source, read_ahead=10)
        assert bodies(await worker.received(10)) == numbered(10)
        await quiet()
        left.append(await rig.unsettled(source.name))
        await worker.stop()
    assert left[0] - left[-1] < len(left), "each takes one more at most, for its anchor"


@on_classic
async def test_a_loop_that_ends_around_a_worker_counts_as_a_death(rig):
    """Or a message whose handler ends the loop would never be parked."""
    worker, _ = await holding(rig, numbered(1))
    worker.subscription._task.cancel()
    await asyncio.wait([worker.subscription._task])
    (again,) = await (await successor(worker)).received(1)
    assert again.history == SUSPECTED
