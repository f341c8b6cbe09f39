"""FastStream on uvloop, with its logging, dependency injection and default JSON decoding off.

Its default on Kafka commits before handling, and its `ACK` policy commits every message. So this acks many
messages at once. Its `max_workers` is at-least-once only with one consumer for each partition, so work
that waits is taken in batches and spread over tasks by hand.
"""

import asyncio
import itertools
from typing import Any

import uvloop
from faststream import AckPolicy
from faststream.kafka import KafkaBroker
from faststream.rabbit import Channel, RabbitBroker, RabbitQueue

from .. import handlers
from ..job import Job
from ..workloads import BATCH_SIZE
from .tuning import ACK_EVERY, AT_ONCE, UNCONFIRMED, prefetch

_COMMIT_EVERY = 10_000


def run(job: Job) -> None:
    uvloop.run(_main(job))


async def _main(job: Job) -> None:
    broker = _kafka(job) if job.on_kafka else _rabbitmq(job)
    await broker.start()
    await asyncio.Event().wait()


async def _undecoded(message: Any) -> Any:
    return message


def _kafka(job: Job) -> KafkaBroker:
    broker = KafkaBroker(job.server, logger=None, apply_types=False, acks="all", max_batch_size=1 << 20)
    handle, by_hand = handlers.plain(job.workload), handlers.by_hand(job.workload)
    turns = itertools.count(1)

    async def serial(message: Any) -> None:
        handle(message.body)
        if next(turns) % _COMMIT_EVERY == 0:
            await message.ack()

    async def threaded(message: Any) -> None:
        await asyncio.to_thread(handle, message.body)
        if next(turns) % _COMMIT_EVERY == 0:
            await message.ack()

    async def batched(message: Any) -> None:
        await handlers.batch(message.body)
        if next(turns) % (_COMMIT_EVERY // BATCH_SIZE) == 0:
            await message.ack()

    async def concurrent(message: Any) -> None:
        await asyncio.gather(*(by_hand(record.key, record.value) for record in message.raw_message))
        await message.ack()

    async def move(message: Any) -> None:
        handlers.start_moving()
        await broker.publish_batch(*message.body, topic=job.spare)
        await message.ack()

    def subscribe(topics: Any, function: Any, size: int | None = None, group: str = job.group) -> None:
        broker.subscriber(
            *topics,
            group_id=group,
            auto_offset_reset="earliest",
            ack_policy=AckPolicy.MANUAL,
            decoder=_undecoded,
            batch=size is not None,
            max_records=size,
        )(function)

    if job.workload.mode == "redrive":
        subscribe([job.spare], serial)
        subscribe(job.sources, move, AT_ONCE, f"{job.group}-mover")
    elif job.waits:
        subscribe(job.sources, concurrent, AT_ONCE)
    elif job.workload.handler == "batch":
        subscribe(job.sources, batched, BATCH_SIZE)
    else:
        subscribe(job.sources, threaded if job.workload.handler == "def" else serial)
    return broker


def _rabbitmq(job: Job) -> RabbitBroker:
    broker = RabbitBroker(job.url, logger=None, apply_types=False)
    handle, by_hand = handlers.plain(job.workload), handlers.by_hand(job.workload)
    bodies: list[bytes] = []

    async def serial(message: Any) -> None:
        handle(message.body)
        if message.raw_message.delivery_tag % ACK_EVERY == 0:
            await message.ack(multiple=True)

    async def threaded(message: Any) -> None:
        await asyncio.to_thread(handle, message.body)
        await message.ack()

    async def batched(message: Any) -> None:
        bodies.append(message.body)
        if len(bodies) == BATCH_SIZE:
            handlers.plain_batch(bodies)
            bodies.clear()
            await message.ack(multiple=True)

    async def concurrent(message: Any) -> None:
        await by_hand(message.raw_message.routing_key, message.body)
        await message.ack()

    async def move(message: Any) -> None:
        handlers.start_moving()
        await broker.publish(message.body, job.spare, persist=True)
        await message.ack()

    def subscribe(queues: Any, function: Any) -> None:
        channel = Channel(prefetch_count=UNCONFIRMED if function is move else prefetch(job))
        for name in queues:
            queue = RabbitQueue(name, declare=False)
            subscriber = broker.subscriber(
                queue, channel=channel, ack_policy=AckPolicy.MANUAL, decoder=_undecoded
            )
            subscriber(function)
            # It would requeue what arrives just as it starts, and so break key order.
            subscriber.running = True

    if job.workload.mode == "redrive":
        subscribe([job.spare], serial)
        subscribe(job.sources, move)
    else:
        special = {"def": threaded, "batch": batched}.get(job.workload.handler, serial)
        subscribe(job.sources, concurrent if job.waits else special)
    return broker
