"""Faults that last or repeat."""

import asyncio
import contextlib

from tests.contract.support import Worker, bodies, holding, numbered, quiet
from tests.rigs import eventually
from tidegate.reasons import Reason

from .support import on_classic, on_quorum, side, worker_at


@contextlib.asynccontextmanager
async def refusing_retries(rig, worker):
    """Only a policy can limit the real retry queue, so its copies go to a queue that takes nothing."""
    link, retry, full = worker.broker._connector.link, side(rig, worker.source, "retry"), rig.name()
    await link.declare(full, {"x-max-length": 0, "x-overflow": "reject-publish"})
    send = link.send
    link.send = lambda queue, messages: send(full if queue == retry else queue, messages)
    yield
    link.send = send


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
    async with refusing_retries(rig, worker):
        worker.subscription.resize(100)
        await worker.until(lambda: len(worker.assignments) > 2, "a third epoch")
        await worker.until(lambda: Reason.COPY_REFUSED in worker.troubles, "a report")
        await quiet()
        assert await rig.unsettled(source) == 5
        worker.settles = True
    assert sorted(bodies((await worker.received(10))[5:])) == numbered(5)


@on_quorum
async def test_a_slow_copy_leaves_no_brake_behind(rig):
    worker, _ = await holding(rig, [b"twice"])
    await worker.stop()
    worker = await worker_at(rig, rig.url, worker.source, read_ahead=0, delivery_limit=2)
    await worker.owning()
    brake = side(rig, worker.source, "brake")
    async with refusing_retries(rig, worker):
        worker.subscription.resize(100)
        await worker.until(lambda: rig.exists(brake), "the brake")

    async def gone():
        return not await rig.exists(brake)

    await worker.until(gone, "the brake to go")
    await worker.saw(b"twice")
