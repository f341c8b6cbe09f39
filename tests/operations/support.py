"""Several workers of one group, in one process."""

import asyncio
import bisect
from contextlib import AsyncExitStack
from typing import NamedTuple

import pytest

from tests.rigs import Record, on
from tidegate import App, BrokerError, Context, Message
from tidegate.clock import running_clock


def virtual(test):
    """On the memory broker and a virtual clock."""
    return on("memory")(pytest.mark.looptime(noop_cycles=0)(test))


def now():
    return running_clock().now()


def numbered(count, first=0, **options):
    return [Record(b"%d" % number, **options) for number in range(first, first + count)]


def of_tenant(tenant, count):
    return numbered(count, headers=[("tenant", tenant)])


class Call(NamedTuple):
    at: float
    worker: App
    source: str
    body: bytes
    is_replay: bool


class Team:
    """Its apps read `sources` through the dependency "db", note each start in `calls`, and run `work`."""

    def __init__(self, rig, db=None, **options):
        self.rig = rig
        self.calls = []
        self.sources = []
        self.db = db or {}
        self.options = {"order_by": None} | options
        self.brokers = {}
        self._running = {}

    async def work(self, message, ctx):
        await asyncio.sleep(0.01)

    async def source(self, partitions=1):
        self.sources.append(await self.rig.source(partitions))
        return self.sources[-1]

    def app(self, sources=None, **options):
        broker = self.rig.broker()
        app = App(broker, group=self.rig.group, grace=1)
        self.brokers[app] = broker
        db = app.dependency("db", **self.db)

        @app.handler(sources or self.sources, uses=db, **self.options | options)
        async def handle(message: Message, ctx: Context):
            self.calls.append(Call(now(), app, message.source, message.body, ctx.is_replay))
            await self.work(message, ctx)

        return app

    async def start(self, app=None):
        app = app or self.app()
        stack = self._running[app] = AsyncExitStack()
        await stack.enter_async_context(app.running())
        return app

    async def stop(self, app):
        await self._running.pop(app).aclose()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        await asyncio.gather(*map(self.stop, list(self._running)))

    def cut_off(self, app):
        """From now on the app's broadcasts fail, though it goes on consuming. Returns the cure."""

        async def refuse(*_, **__):
            raise BrokerError("refused")

        broker = self.brokers[app]
        broker.broadcast = refuse
        return lambda: delattr(broker, "broadcast")

    def count(self, since=0.0, **like):
        calls = (call for call in self.calls if call.at >= since)
        return sum(all(getattr(call, name) == value for name, value in like.items()) for call in calls)

    async def rate(self, seconds, **like):
        """Calls a second, over the next seconds."""
        began = now()
        await asyncio.sleep(seconds)
        return self.count(began, **like) / seconds

    def windows(self, since):
        """The lowest and the highest rate in any 5 s from then until now."""
        times = [call.at for call in self.calls]
        starts = [since + step / 20 for step in range(int((now() - since - 5) * 20) + 1)]
        rates = [(bisect.bisect(times, at + 5) - bisect.bisect(times, at)) / 5 for at in starts]
        return min(rates), max(rates)
