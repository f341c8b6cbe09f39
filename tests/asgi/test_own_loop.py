"""Dependencies and the gate in a program that has its own consumer loop, and no handlers."""

import asyncio

import aio_pika
import pytest
from aiokafka import AIOKafkaConsumer

from tests.engine.tools import Gauge, now, run_virtually
from tests.rigs import on
from tidegate import App, Overloaded
from tidegate.asgi import Gate


async def kafka_bodies(rig, source):
    server = rig.url.removeprefix("kafka://")
    async with AIOKafkaConsumer(source, bootstrap_servers=server, auto_offset_reset="earliest") as consumer:
        for _ in range(40):
            yield (await consumer.getone()).value


async def rabbitmq_bodies(rig, source):
    async with await aio_pika.connect(rig.url) as connection:
        queue = await (await connection.channel()).get_queue(source)
        async with queue.iterator() as messages:
            for _ in range(40):
                async with (message := await anext(messages)).process():
                    yield message.body


@on("kafka", "rabbitmq")
async def test_a_dependency_limits_the_calls_of_a_bare_client(rig):
    app, inside, done = App(), Gauge(), []
    db, gate = app.dependency("db", max_concurrency=3, adaptive=False), Gate(app)
    source, sent = await rig.source(), [b"%02d" % number for number in range(40)]
    await rig.produce(source, sent)
    all_read = asyncio.Event()

    async def store(body):
        async with db.call(wait=None):
            with inside:
                await all_read.wait()
                done.append(body)

    async with asyncio.TaskGroup() as tasks:
        async for body in (kafka_bodies if rig.kind == "kafka" else rabbitmq_bodies)(rig, source):
            await gate.wait("default", uses=db)
            tasks.create_task(store(body))
        all_read.set()
    app.governor().close()
    assert (inside.peak, sorted(done)) == (3, sent)


def test_the_limit_finds_a_capacity_with_no_broker():
    db, inside, served, refused = App().dependency("db"), Gauge(), [], []

    async def caller():
        while now() < 30:
            try:
                async with db.call(wait=None):
                    if inside.inside >= 10:
                        raise Overloaded
                    with inside:
                        await asyncio.sleep(0.1)
                served.append(now())
            except Overloaded:
                refused.append(now())

    async def main():
        await asyncio.gather(*(caller() for _ in range(100)))

    run_virtually(main())
    assert len(served) > 0.6 * 30 * 100
    assert len(refused) < 0.1 * len(served)


def test_a_rate_holds_with_no_broker():
    api = App().dependency("api", rate="20/s")

    async def main():
        for _ in range(101):
            async with api.call():
                pass
        return now()

    assert run_virtually(main()) == pytest.approx(5, rel=0.05)
