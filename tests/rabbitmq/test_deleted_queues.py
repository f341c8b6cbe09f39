"""A side queue that is deleted takes its messages with it, so the worker must say which it was."""

import asyncio

from tests.contract.support import REJECTED, holding
from tests.rigs import eventually

from .support import on_classic, side

pytestmark = on_classic


def warnings(caplog, queue):
    return [line for line in caplog.messages if repr(queue) in line and "deleted, with" in line]


async def test_one_that_copies_find_missing_is_named_once(rig, caplog):
    worker, messages = await holding(rig, [b"a", b"b", b"c"])
    await rig.delete(queue := side(rig, worker.source, "parked"))
    await asyncio.gather(*(worker.assignment.park(message, REJECTED) for message in messages))
    assert len(warnings(caplog, queue)) == 1


async def test_one_that_is_missing_when_the_source_starts_again_is_named(rig, caplog):
    worker, _ = await holding(rig, [b"a"])
    assert "deleted" not in caplog.text
    await rig.delete(queue := side(rig, worker.source, "delay-8s"))
    worker.assignment._epoch.end(0)
    await worker.received(2)
    assert len(warnings(caplog, queue)) == 1


async def test_a_lane_that_nobody_reads_is_named_and_declared_again(rig, caplog):
    worker, (first, second) = await holding(rig, [b"a", b"b"])
    worker.assignment.set_aside(b"lane", [first])
    await worker.assignment._lanes.flush()
    await rig.delete(queue := side(rig, worker.source, "lane-0"))
    await eventually(lambda: warnings(caplog, queue), "the warning")
    worker.assignment.set_aside(b"lane", [second])
    await worker.assignment._lanes.flush()
    assert await rig.exists(queue)
    assert len(warnings(caplog, queue)) == 1


async def test_a_cancelled_consumer_names_its_queue(rig):
    worker, _ = await holding(rig, [b"a"])
    ending = worker.assignment._epoch.ending
    await rig.delete(worker.source)
    assert repr(worker.source) in str((await ending).error)
