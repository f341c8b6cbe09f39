"""An app in one of anyio's task groups, which can only end it by cancelling it."""

import asyncio

import anyio

from tests.rigs import on
from tests.rigs.waiting import eventually
from tidegate import App


@on("rabbitmq")
async def test_a_cancelled_scope_lets_the_app_drain_and_disconnect(rig):
    app, source = App(rig.url, group=rig.group), await rig.source()
    started, cancelled, done = asyncio.Event(), asyncio.Event(), []

    @app.handler(source)
    async def handle(body: bytes):
        started.set()
        await cancelled.wait()
        await asyncio.sleep(0.05)
        done.append(body)

    async def consume():
        async with app.running():
            await anyio.sleep_forever()

    await rig.produce(source, [b"1"])
    before = asyncio.all_tasks()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(consume)
        await started.wait()
        tasks.cancel_scope.cancel()
        cancelled.set()
    assert done == [b"1"]
    await eventually(lambda: asyncio.all_tasks() <= before)
    assert await rig.unsettled(source) == 0
