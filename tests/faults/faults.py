"""The faults. Each takes a stage and a seeded `Random`, and has healed when it returns."""

import asyncio
import contextlib
import signal

import psutil

from tidegate.broker import side_name

from .ledger import Kind
from .stage import SESSION

_MOST_WORKERS = 3
# For a worker to notice that its connection has gone.
_NOTICE = 1.0
# One for each of a storm's six tenants, and two to spare.
_LANES_USED = 8


def victim(stage, random):
    """An ordered queue has one owner, and a fault on a worker that stands by shows little."""
    busy = [worker for worker in stage.live if worker.status.held]
    return random.choice(busy or stage.live)


@contextlib.asynccontextmanager
async def frozen(stage, worker):
    with stage.disturbing(worker):
        worker.signal(signal.SIGSTOP)
        await stage.until(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED, "the stop")
        stage.ledger.write(Kind.FROZEN, worker.pid)
        yield
    worker.signal(signal.SIGCONT)


@contextlib.asynccontextmanager
async def alarmed(server):
    await asyncio.to_thread(server.alarm, True)
    try:
        yield
    finally:
        await asyncio.to_thread(server.alarm, False)


async def reconnect(rig):
    """Kafka's clients do so by themselves."""
    if not rig.partitioned:
        import aio_pika

        rig.connection = await rig._stack.enter_async_context(await aio_pika.connect(rig.url))


async def kill(stage, random):
    stage.kill(victim(stage, random))
    await stage.start()


async def terminate(stage, random):
    await asyncio.gather(stage.terminate(victim(stage, random)), stage.start())


async def freeze(stage, random):
    async with frozen(stage, victim(stage, random)):
        await asyncio.sleep(SESSION + random.uniform(1, 2))


async def join_or_leave(stage, random):
    if len(stage.live) < _MOST_WORKERS:
        await stage.start()
    else:
        await stage.terminate(victim(stage, random))


async def cut(stage, random):
    with stage.disturbing(worker := victim(stage, random)):
        worker.proxy.refuse()
        await asyncio.sleep(random.choice([0, 0.5]))
        worker.proxy.heal()
        await asyncio.sleep(_NOTICE)


async def black_hole(stage, random):
    with stage.disturbing(worker := victim(stage, random)):
        worker.proxy.black_hole()
        await asyncio.sleep(SESSION + random.uniform(-2, 2))
        worker.proxy.heal()
        await asyncio.sleep(_NOTICE)


async def outage(stage, random):
    stage.switch("outage")
    await asyncio.sleep(random.uniform(2, 4))
    stage.switch("outage", False)


async def crash_broker(stage, random):
    await restart_broker(stage, random, stage.server.kill)


async def restart_broker(stage, random=None, end=None):
    with stage.disturbing(*stage.live):
        await asyncio.to_thread(end or stage.server.stop)
        await asyncio.to_thread(stage.server.start)
        await reconnect(stage.rig)


async def memory_alarm(stage, random):
    async with alarmed(stage.server):
        await asyncio.sleep(random.uniform(1, 3))


ON_WORKERS = [kill, terminate, freeze, join_or_leave, cut, black_hole, outage]


async def declare_lanes(stage):
    """A crash just after a worker has declared one would leave that quorum queue unusable."""
    if stage.rig.kind == "quorum":
        for index in range(_LANES_USED):
            name = side_name(stage.source, stage.rig.group, f"lane-{index}")
            await stage.rig.source(name=name, arguments={"x-delivery-limit": -1})


def on_broker(stage):
    """The faults that need a broker of the stage's own."""
    return [crash_broker, restart_broker] + ([] if stage.rig.partitioned else [memory_alarm])
