"""Puts a workload's messages on a broker, and clears up after each measurement."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aio_pika

from tests.rigs import Record, Rig, open_rig

from .workloads import PUBLISH_RATE, Backlog, Workload


@dataclass
class Place:
    """Where one measurement finds its messages."""

    rig: Rig
    group: str
    sources: list[str]
    spare: str | None = None


def _record(backlog: Backlog, number: int) -> Record:
    key = b"key-%d" % backlog.key(number) if backlog.keys else None
    headers = [("tenant", b"tenant-%d" % backlog.tenant(number))] if backlog.tenants else []
    return Record(backlog.body(number), key, headers)


async def _paced(backlog: Backlog) -> AsyncIterator[bytes]:
    while True:
        await asyncio.sleep(-time.monotonic() % (1 / PUBLISH_RATE))
        yield backlog.body(time.monotonic_ns())


class KafkaStage:
    """A backlog is loaded once, and each measurement reads it with a new group."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._loaded: dict[Backlog, list[str]] = {}

    async def places(self, workload: Workload, count: int) -> list[Place]:
        backlog, rig = workload.backlog, self._rig
        if backlog not in self._loaded:
            self._loaded[backlog] = await self._load(backlog)
        places = [Place(rig, rig.new_group(), self._loaded[backlog]) for _ in range(count)]
        for place in places:
            if workload.mode == "latency":
                place.sources = [await rig.source(backlog.partitions, f"{place.group}.live")]
            elif workload.mode == "redrive":
                place.spare = await rig.source(backlog.partitions, f"{place.group}.spare")
        return places

    async def trickle(self, place: Place, backlog: Backlog) -> None:
        async for body in _paced(backlog):
            await self._rig.producer.send(place.sources[0], body)

    async def clear(self, place: Place) -> None:
        admin = self._rig.admin
        if topics := [name for name in await admin.list_topics() if f"{place.group}." in name]:
            await admin.delete_topics(topics)

    async def _load(self, backlog: Backlog) -> list[str]:
        """In whole batches of the default 16 KiB: several times as fast as a `send` for each record."""
        producer = self._rig.producer
        topics = await asyncio.gather(*(self._rig.source(backlog.partitions) for _ in range(backlog.sources)))
        logs = list(itertools.product(topics, range(backlog.partitions)))
        sends = []
        ordered = sorted(range(backlog.count), key=backlog.log)
        for log, numbers in itertools.groupby(ordered, backlog.log):
            topic, partition = logs[log]
            batch = producer.create_batch()
            for number in numbers:
                body, key, headers, _ = _record(backlog, number)
                while batch.append(key=key, value=body, headers=headers, timestamp=None) is None:
                    sends.append(await producer.send_batch(batch, topic, partition=partition))
                    batch = producer.create_batch()
            sends.append(await producer.send_batch(batch, topic, partition=partition))
        await asyncio.gather(*sends)
        return topics


class RabbitMQStage:
    """Each measurement has queues of its own. One fanout fills those of a whole row."""

    def __init__(self, kind: str, url: str, stack: contextlib.AsyncExitStack) -> None:
        self._kind, self._url, self._stack = kind, url, stack
        self._open: dict[Rig, contextlib.AsyncExitStack] = {}

    async def places(self, workload: Workload, count: int) -> list[Place]:
        backlog = workload.backlog
        first, *others = places = [await self._place(workload) for _ in range(count)]
        if workload.mode == "latency":
            return places
        async with first.rig.connection.channel() as channel:
            for other in others:
                for exchange, queue in zip(first.sources, other.sources, strict=True):
                    await (await channel.get_queue(queue, ensure=False)).bind(exchange)
        for index, exchange in enumerate(first.sources):
            numbers = range(index, backlog.count, backlog.sources)
            await first.rig.produce(exchange, (_record(backlog, number) for number in numbers))
        return places

    async def trickle(self, place: Place, backlog: Backlog) -> None:
        async with place.rig.connection.channel(publisher_confirms=False) as channel:
            async for body in _paced(backlog):
                await channel.default_exchange.publish(aio_pika.Message(body), place.sources[0])

    async def clear(self, place: Place) -> None:
        await self._open.pop(place.rig).aclose()

    async def _place(self, workload: Workload) -> Place:
        stack = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        rig = await stack.enter_async_context(open_rig(self._kind, self._url))
        self._open[rig] = stack
        sources = await asyncio.gather(*(rig.source() for _ in range(workload.backlog.sources)))
        spare = await rig.source() if workload.mode in ("replay", "redrive") else None
        return Place(rig, rig.group, sources, spare)


Stage = KafkaStage | RabbitMQStage


async def open_stage(broker: str, url: str, stack: contextlib.AsyncExitStack) -> Stage:
    if broker == "kafka":
        return KafkaStage(await stack.enter_async_context(open_rig("kafka", url)))
    return RabbitMQStage("quorum" if broker == "quorum" else "rabbitmq", url, stack)
