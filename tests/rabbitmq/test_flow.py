"""The prefetch, which is all that keeps a pushing broker in bounds."""

import asyncio

from tests.contract.support import Worker, bodies, firsts, holding, numbered, quiet, successor
from tidegate.broker import Source
from tidegate_rabbitmq import starvation

from .support import on_both, on_classic, on_quorum, worker_at

MEGABYTE = 1 << 20


class Capped(Worker):
    """Has room for 4 MiB of unsettled bodies."""

    def room_bytes(self):
        return max(4 * MEGABYTE - sum(len(message.body) for message in self.held), 0)


def large(count):
    return [body.ljust(MEGABYTE) for body in numbered(count)]


@on_classic
async def test_large_messages_stay_on_the_broker(rig):
    source = await rig.source()
    await rig.produce(source, large(30))
    worker = await Capped.start(rig, source)
    await worker.received(4)
    await quiet()
    assert len(worker.messages) == 4
    assert await rig.unsettled(source) >= 30 - 16


@on_both
async def test_messages_that_outgrow_their_window_come_again_in_order(rig):
    source = Source(await rig.source(), ordered=True)
    await rig.produce(source.name, numbered(100))
    worker = await Capped.start(rig, source)
    worker.settle(*await worker.received(100))
    await rig.produce(source.name, large(40))
    await worker.until(lambda: worker.revocations, "a new epoch")

    def finished():
        if worker.assignment:
            worker.settle(*worker.held)
            done.extend(bodies(worker.held))
            worker.held = []
            worker.subscription.refill()
        return len(set(done)) == 40

    done = []
    await worker.until(finished, "the large messages")
    assert [body.strip() for body in firsts(done)] == numbered(40)


@on_both
async def test_a_paused_worker_leaves_an_unordered_queue_to_the_others(rig):
    paused, _ = await holding(rig, [b"first"], settle=True)
    paused.subscription.resize(0)

    async def cancelled():
        async with rig.connection.channel() as channel:
            return not (
                await channel.declare_queue(paused.source, passive=True)
            ).declaration_result.consumer_count

    await paused.until(cancelled, "the consumer to go")
    await rig.produce(paused.source, numbered(20))
    assert bodies(await (await successor(paused)).received(20)) == numbered(20)


@on_classic
async def test_stuck_messages_do_not_keep_a_slightly_larger_read_ahead_from_filling(rig):
    source = await rig.source()
    await rig.produce(source, numbered(20))
    worker = await Worker.start(rig, source, read_ahead=10)
    await worker.received(10)
    worker.subscription.resize(12)
    assert bodies(await worker.received(12)) == numbered(12)


@on_both
async def test_the_window_of_a_busy_worker_grows_though_the_broker_is_far_away(rig):
    source, proxy = await rig.source(), await rig.proxy()
    await rig.produce(source, numbered(600))
    worker = await worker_at(rig, proxy.url, source, read_ahead=30)
    await worker.received(30)
    proxy.delay = 0.1
    for number in range(300):
        if number == 20:
            worker.subscription.resize(200)
        if len(worker.held) > 60:
            break
        if worker.held:
            worker.settle(worker.held.pop(0))
        await asyncio.sleep(0.01)
    assert len(worker.held) > 60


@on_classic
async def test_acks_are_not_withheld_for_a_change_that_was_called_off(rig):
    source = await rig.source()
    worker = await Worker.start(rig, source, read_ahead=40)
    await rig.produce(source, numbered(30))
    await worker.received(30)
    worker.subscription.resize(10)
    for wait in (0.04, 0.06, 0.1, 0.18, 0.34, 0.66):
        worker.settle(worker.held.pop())
        await asyncio.sleep(wait)
    while worker.held:
        worker.settle(worker.held.pop())
    worker.subscription.resize(40)
    await asyncio.sleep(0.1)
    await rig.produce(source, numbered(40))
    await worker.received(70, timeout=0.5)


@on_both
async def test_a_lone_worker_has_the_whole_backlog_after_its_window_changed(rig):
    source = await rig.source()
    await rig.produce(source, numbered(500))
    worker = await Worker.start(rig, source, read_ahead=10)
    await worker.received(10)
    worker.subscription.resize(50)
    await worker.received(50)
    await worker.backlog_of(450)


@on_classic
async def test_paused_workers_still_divide_the_backlog(rig):
    source = await rig.source()
    await rig.produce(source, numbered(500))
    workers = [await Worker.start(rig, source, read_ahead=10) for _ in range(2)]
    for worker in workers:
        await worker.received(10)
    for worker in workers:
        await worker.backlog_of(240)
    for worker in workers:
        worker.subscription.resize(0)
    await rig.produce(source, numbered(20))
    await quiet()
    assert [await worker.subscription.backlog() for worker in workers] == [250, 250]


@on_quorum
async def test_a_worker_in_line_behind_a_single_active_consumer_does_not_start_again(rig, monkeypatch):
    monkeypatch.setattr(starvation, "_PERIOD", 0.2)
    source = await rig.source(arguments={"x-single-active-consumer": True})
    former = await Worker.start(rig, source, settle=True, read_ahead=10)
    await rig.produce(source, numbered(20))
    await former.received(20)
    former.subscription.resize(0)
    await former.until(lambda: not former.assignment.intake.source.consumer.prefetch, "the pause")
    active = await Worker.start(rig, source, read_ahead=10)
    await rig.produce(source, numbered(50))
    await active.received(10)
    former.subscription.resize(10)
    await asyncio.sleep(1.2)
    assert not former.revocations
