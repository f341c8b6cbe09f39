"""Faults that last or repeat."""

import asyncio

from tests.contract.support import Worker, bodies, numbered, quiet
from tests.rigs import eventually
from tidegate.reasons import Reason

from .support import on_classic, on_quorum, side, worker_at


@on_classic
async def test_a_failed_reconnection_is_logged_once_for_each_cause(rig, caplog):
    proxy = await rig.proxy()
    await rig.broker(proxy.url).connect(rig.group)
    proxy.refuse()
    await eventually(lambda: "Cannot connect" in caplog.text, "the cause")
    await quiet()
    causes = [line for line in caplog.messages if "Cannot connect" in line]
    assert len(causes) == len(set(causes))


@on_classic
async def test_a_fault_at_the_start_of_every_epoch_backs_off(rig):
    class Faulty(Worker):
        def assigned(self, assignment):
            super().assigned(assignment)
            # The broker closes the channel for an ack that it did not ask for.
            assignment.intake.source.channel.ack(0, [999])
            starts.append(asyncio.get_running_loop().time())

    starts = []
    worker = await Faulty.start(rig, await rig.source())
    await worker.until(lambda: len(starts) == 6, "six epochs")
    assert starts[5] - starts[4] >= 1.6


@on_quorum
async def test_the_brake_stays_on_while_the_retry_queue_refuses_copies(rig):
    source = await rig.source(arguments={"x-delivery-limit": 3})
    await rig.produce(source, numbered(5))
    worker = await worker_at(rig, rig.url, source, read_ahead=0, delivery_limit=3, consumer_timeout="1s")
    await worker.owning()
    # Only a policy can limit the real one, so the copies are pointed at a queue that takes nothing.
    full = rig.name()
    await worker.broker._connector.link.declare(full, {"x-max-length": 0, "x-overflow": "reject-publish"})
    link, retry = worker.broker._connector.link, side(rig, source, "retry")
    send = link.send
    link.send = lambda queue, messages: send(full if queue == retry else queue, messages)

    worker.subscription.resize(100)
    await worker.until(lambda: len(worker.assignments) > 2, "a third epoch")
    await worker.until(lambda: Reason.COPY_REFUSED in worker.troubles, "a report")
    await quiet()
    assert await rig.unsettled(source) == 5

    link.send, worker.settles = send, True
    assert sorted(bodies((await worker.received(10))[5:])) == numbered(5)
