"""Passes over parked messages."""

import asyncio

import pytest

from tidegate.clock import running_clock

from .support import REJECTED, attempts, bodies, holding, look, numbered, parked, quiet, successor


async def park(worker, messages):
    for message in messages:
        await worker.assignment.park(message, REJECTED)
        worker.settle(message)


async def test_looking_changes_nothing(rig):
    worker, messages = await holding(rig, numbered(6))
    assert await parked(worker.broker, worker.source) == []
    began = running_clock().wall()
    await park(worker, messages[:5])
    operator = await rig.connect()

    found = []
    async with operator.parking(worker.source) as parking:
        async for each in parking:
            if not found:
                await park(worker, messages[5:])
            found.append(each)
    assert [(look(each.message), each.message.history) for each in found] == [
        (look(message), REJECTED) for message in messages[:5]
    ]
    assert all(began - 1 <= each.parked_at <= running_clock().wall() + 1 for each in found)
    assert len({each.id for each in found}) == 5

    with pytest.raises(LookupError):
        async with operator.parking(worker.source) as parking:
            await anext(aiter(parking))
            raise LookupError

    async def look_and_hang():
        async with operator.parking(worker.source) as parking:
            async for _ in parking:
                looked.set()
                await asyncio.Event().wait()

    looked = asyncio.Event()
    task = asyncio.create_task(look_and_hang())
    await looked.wait()
    task.cancel()
    await asyncio.wait([task])

    again = await parked(operator, worker.source)
    assert [each.id for each in again[:5]] == [each.id for each in found]
    assert bodies(each.message for each in again) == numbered(6)
    assert len(worker.messages) == 6


async def test_redrive_and_purge_remove_only_the_chosen_and_need_no_worker(rig):
    worker, messages = await holding(rig, numbered(6))
    await park(worker, messages)
    await worker.stop()

    operator = await rig.connect()
    async with operator.parking(worker.source) as parking:
        found = []
        async for each in parking:
            found.append(each)
            if each.message.body in (b"0", b"3"):
                await parking.redrive([each])
        await parking.purge([found[1], found[5]])
    await operator.close()

    worker = await successor(worker)
    assert [each.id for each in await parked(worker.broker, worker.source)] == [found[2].id, found[4].id]
    await worker.received(2)
    await quiet()
    assert [(look(m), attempts(m)) for m in worker.messages] == [(look(messages[n]), 0) for n in (0, 3)]


async def test_each_group_has_its_own_parking(rig):
    worker, messages = await holding(rig, [b"bad"])
    await park(worker, messages)
    assert await parked(await rig.connect(rig.new_group()), worker.source) == []
    assert len(await parked(worker.broker, worker.source)) == 1
