"""Who obeys the brake, and what releases it."""

import asyncio

import pytest

from tests.contract.support import Worker, bodies, holding, numbered, quiet, successor
from tidegate.reasons import Reason
from tidegate_rabbitmq import assignment
from tidegate_rabbitmq.copies import PROBE, Outgoing
from tidegate_rabbitmq.link import Link
from tidegate_rabbitmq.properties import persistent

from .support import on_quorum, side, worker_at

pytestmark = on_quorum


async def refuse(rig, link, monkeypatch, refused):
    """Until the list that this returns is cleared, what is sent to the queue goes to a full one."""
    full, queues, real = rig.name(), [refused], Link.send
    await link.declare(full, {"x-max-length": 0, "x-overflow": "reject-publish"})
    monkeypatch.setattr(
        Link,
        "send",
        lambda link, queue, *more, **how: real(link, full if queue in queues else queue, *more, **how),
    )
    return queues


async def test_an_ordered_source_stays_braked_while_its_front_queue_refuses_copies(rig, monkeypatch):
    worker, _ = await holding(rig, numbered(5), ordered=True)
    source = worker.subscription._source
    await worker.stop()
    worker = await worker_at(rig, rig.url, source, read_ahead=0, delivery_limit=2, consumer_timeout="1s")
    await worker.owning()
    refused = await refuse(rig, worker.broker._connector.link, monkeypatch, side(rig, source.name, "front"))
    worker.subscription.resize(100)
    await worker.until(lambda: len(worker.assignments) > 1, "a second epoch")
    await worker.until(lambda: Reason.COPY_REFUSED in worker.troubles, "a report")
    await quiet()
    assert await rig.unsettled(source.name) == 5
    refused.clear()
    assert bodies(await worker.received(5))[:5] == numbered(5)


async def test_probes_in_the_front_queue_neither_hide_nor_delay_its_messages(rig):
    worker, _ = await holding(rig, [b"source"], ordered=True)
    await worker.stop()
    link, front = (await rig.connect())._connector.link, side(rig, worker.source, "front")
    for body in numbered(3):
        await link.send(front, [PROBE, PROBE, Outgoing(persistent(b""), body)])
    worker = await successor(worker, ordered=True)
    assert bodies(await worker.received(4, timeout=4)) == [*numbered(3), b"source"]


@pytest.mark.parametrize("alarm", [True, False], ids=["alarm", "no alarm"])
async def test_a_running_worker_obeys_and_clears_a_brake_whose_setter_has_gone(rig, monkeypatch, alarm):
    if not alarm:
        monkeypatch.setattr(assignment, "_BRAKE_PERIOD", 1, raising=False)
    worker = await Worker.start(rig, await rig.source())
    intake, link = (await worker.owning()).intake, worker.broker._connector.link
    brake = worker.subscription._topology.brake
    refused = await refuse(rig, link, monkeypatch, side(rig, worker.source, "retry"))
    link.blocked = alarm
    await link.declare(*brake)
    await worker.until(lambda: intake.braked and not intake.source.prefetch, "the stop", timeout=3)
    await rig.produce(worker.source, [b"later"])
    await quiet()
    assert not worker.held

    link.blocked = False
    refused.clear()
    await worker.saw(b"later")
    assert not await rig.exists(brake.name)


async def test_looking_for_the_brake_without_an_alarm_closes_no_channel(rig, monkeypatch):
    monkeypatch.setattr(assignment, "_BRAKE_PERIOD", 1)
    worker = await Worker.start(rig, await rig.source())
    await worker.owning()
    link, asked = worker.broker._connector.link, []
    depth = link.depth
    link.depth = lambda queue: asked.append(queue) or depth(queue)
    await asyncio.sleep(1.7)
    assert side(rig, worker.source, "brake") not in asked
