"""Dependencies of many shapes. Each function builds one, and returns what makes a call to it."""

import asyncio
import itertools
import math
import random
from asyncio import sleep
from collections import Counter

from tidegate import Overloaded

SHAPES = {}
"""By name: the function, and the most successful calls a second that its dependency can give."""


def capacity(rate):
    def register(shape):
        SHAPES[shape.__name__.replace("_", "-")] = shape, rate
        return shape

    return register


def now():
    return asyncio.get_running_loop().time()


def about(mean):
    """Log-normal, with a standard deviation of 0.4 of the mean."""
    variance = math.log1p(0.4**2)
    return mean * random.lognormvariate(-variance / 2, math.sqrt(variance))


def pool(workers):
    free = asyncio.Semaphore(workers)

    async def work(seconds):
        async with free:
            await sleep(seconds)

    return work


def brittle(most, service, down, error):
    """It has no queue. A call beyond the `most` at once fails, and so do all for the next `down` seconds."""
    running, up_at = 0, 0

    async def call():
        nonlocal running, up_at
        if now() >= up_at and running >= most:
            up_at = now() + down
        if now() <= up_at:
            await sleep(0.01)
            raise error
        running += 1
        await sleep(about(service))
        running -= 1

    return call


@capacity(200)
def shards():
    """Each call goes to one of eight small pools"""
    pools = [pool(5) for _ in range(8)]
    return lambda: random.choice(pools)(about(0.2))


@capacity(400 / 3)
def slow_shard():
    """One pool of four is three times slower"""
    pools = [(pool(10), service) for service in (0.1, 0.1, 0.1, 0.3)]

    async def call():
        work, service = random.choice(pools)
        await work(about(service))

    return call


@capacity(250)
def cache():
    """One call in ten misses a cache, and takes 100 times longer in a pool of five"""
    work = pool(5)
    return lambda: work(about(0.2)) if random.random() < 0.1 else sleep(about(0.002))


@capacity(174)
def heavy_tail():
    """Service times follow a Pareto law, up to 250 times the shortest"""
    work = pool(20)
    return lambda: work(0.04 * min(random.paretovariate(1.5), 250))


@capacity(150)
def throttled():
    """A proxy delays calls to keep to a rate"""
    turn = 0

    async def call():
        nonlocal turn
        turn = max(turn + 1 / 150, now())
        await sleep(turn - now() + about(0.1))

    return call


@capacity(200)
def errors():
    """Calls beyond its 20 workers fail with a plain error"""
    return brittle(20, 0.1, 0, ConnectionError)


@capacity(120)
def outages():
    """Refuses connections for 5 s in every 25"""
    work = pool(60)

    async def call():
        if now() % 25 > 20:
            await sleep(0.01)
            raise ConnectionError
        await work(about(0.4))

    return call


@capacity(200)
def bans():
    """A 21st call at once gets every call a 429 for 5 s"""
    return brittle(20, 0.1, 5, Overloaded)


@capacity(100)
def crashes():
    """A 31st call at once takes it down for 10 s"""
    return brittle(30, 0.3, 10, ConnectionError)


@capacity(200)
def hangs():
    """One call in 100 hangs until the handler's timeout of five minutes"""
    work = pool(20)
    return lambda: sleep(3600) if random.random() < 0.01 else work(about(0.1))


@capacity(150)
def retry_after():
    """A quota for each second, whose 429 asks for a wait of 1 s"""
    used = Counter()

    async def call():
        used[second := int(now())] += 1
        if used[second] > 150:
            await sleep(0.02)
            raise Overloaded(retry_after=1)
        await sleep(about(0.1))

    return call


@capacity(160)
def runs():
    """A thousand quick calls, then a thousand that take four times longer"""
    work, count = pool(20), itertools.count()
    return lambda: work(about(0.05 if next(count) // 1000 % 2 else 0.2))


@capacity(200)
def hot_row():
    """One call in ten needs the same lock"""
    work, lock = pool(100), pool(1)
    return lambda: lock(about(0.05)) if random.random() < 0.1 else work(about(0.1))


@capacity(200)
def newest_first():
    """Its queue serves the latest call first"""
    waiting = asyncio.LifoQueue()

    async def serve():
        while True:
            done = await waiting.get()
            await sleep(about(0.1))
            done.set()

    async def call():
        waiting.put_nowait(done := asyncio.Event())
        await done.wait()

    call.workers = [asyncio.create_task(serve()) for _ in range(20)]
    return call
