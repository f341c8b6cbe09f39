"""Bare aio-pika on uvloop, with pika's prefetch and acks. It starts a task for each message."""

import asyncio

import aio_pika
import uvloop
from aio_pika.abc import AbstractIncomingMessage

from .. import handlers
from ..job import Job
from ..workloads import BATCH_SIZE
from .tuning import ACK_EVERY, UNCONFIRMED, prefetch


def run(job: Job) -> None:
    uvloop.run(_main(job))


async def _main(job: Job) -> None:
    handle, by_hand = handlers.plain(job.workload), handlers.by_hand(job.workload)
    bodies: list[bytes] = []

    async def serial(message: AbstractIncomingMessage) -> None:
        handle(message.body)
        if (message.delivery_tag or 0) % ACK_EVERY == 0:
            await message.ack(multiple=True)

    async def batched(message: AbstractIncomingMessage) -> None:
        bodies.append(message.body)
        if len(bodies) == BATCH_SIZE:
            handlers.plain_batch(bodies)
            bodies.clear()
            await message.ack(multiple=True)

    async def concurrent(message: AbstractIncomingMessage) -> None:
        await by_hand(message.routing_key, message.body)
        await message.ack()

    async def move(message: AbstractIncomingMessage) -> None:
        handlers.start_moving()
        await mover.default_exchange.publish(aio_pika.Message(message.body, delivery_mode=2), str(job.spare))
        await message.ack()

    connection = await aio_pika.connect(job.url)
    channel = await connection.channel()
    await channel.set_qos(prefetch_count=prefetch(job))
    on_message = concurrent if job.waits else batched if job.workload.handler == "batch" else serial
    redrive = job.workload.mode == "redrive"
    for name in [str(job.spare)] if redrive else job.sources:
        await (await channel.get_queue(name, ensure=False)).consume(on_message)
    if redrive:
        mover = await connection.channel()
        await mover.set_qos(prefetch_count=UNCONFIRMED)
        await (await mover.get_queue(job.sources[0])).consume(move)
    await asyncio.Event().wait()
