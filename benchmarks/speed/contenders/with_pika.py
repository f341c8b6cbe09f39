"""Bare pika on uvloop: a deep prefetch, and one ack for many messages where they finish in order."""

import asyncio
from typing import Any

import pika
import uvloop
from pika.adapters.asyncio_connection import AsyncioConnection

from .. import handlers
from ..job import Job
from ..workloads import BATCH_SIZE
from .tuning import ACK_EVERY, prefetch


def run(job: Job) -> None:
    uvloop.run(_main(job))


async def _main(job: Job) -> None:
    events: asyncio.Queue[Any] = asyncio.Queue()

    def failed(_: object, error: Exception) -> None:
        events.put_nowait(error)

    async def event() -> Any:
        if isinstance(found := await events.get(), Exception):
            raise found
        return found

    async def open_channel() -> Any:
        connection.channel(on_open_callback=events.put_nowait)
        channel = await event()
        channel.add_on_close_callback(failed)
        channel.basic_qos(prefetch_count=prefetch(job))
        return channel

    loop = asyncio.get_running_loop()
    connection = AsyncioConnection(pika.URLParameters(job.url), events.put_nowait, failed, failed, loop)
    await event()
    channel = await open_channel()
    on_message = (
        _concurrent(job) if job.waits else _batched() if job.workload.handler == "batch" else _serial(job)
    )
    if job.workload.mode == "redrive":
        _move(await open_channel(), job)
    for queue in [job.spare] if job.workload.mode == "redrive" else job.sources:
        channel.basic_consume(queue, on_message)
    await event()


def _serial(job: Job) -> Any:
    handle = handlers.plain(job.workload)

    def on_message(channel: Any, method: Any, _: Any, body: bytes) -> None:
        handle(body)
        if method.delivery_tag % ACK_EVERY == 0:
            channel.basic_ack(method.delivery_tag, multiple=True)

    return on_message


def _batched() -> Any:
    bodies: list[bytes] = []

    def on_message(channel: Any, method: Any, _: Any, body: bytes) -> None:
        bodies.append(body)
        if len(bodies) == BATCH_SIZE:
            handlers.plain_batch(bodies)
            bodies.clear()
            channel.basic_ack(method.delivery_tag, multiple=True)

    return on_message


def _concurrent(job: Job) -> Any:
    handle = handlers.by_hand(job.workload)
    tasks: set[asyncio.Task[None]] = set()

    async def handle_and_ack(channel: Any, method: Any, body: bytes) -> None:
        await handle(method.routing_key, body)
        channel.basic_ack(method.delivery_tag)

    def on_message(channel: Any, method: Any, _: Any, body: bytes) -> None:
        tasks.add(task := asyncio.create_task(handle_and_ack(channel, method, body)))
        task.add_done_callback(tasks.discard)

    return on_message


def _move(channel: Any, job: Job) -> None:
    """Copy from a dead-letter queue. The nth delivery is the nth publish, so a confirm names what to ack."""

    def on_confirm(frame: Any) -> None:
        if isinstance(frame.method, pika.spec.Basic.Ack):
            channel.basic_ack(frame.method.delivery_tag, frame.method.multiple)

    def on_message(channel: Any, _: Any, properties: Any, body: bytes) -> None:
        handlers.start_moving()
        channel.basic_publish("", job.spare, body, properties, mandatory=True)

    channel.confirm_delivery(on_confirm)
    channel.basic_consume(job.sources[0], on_message)
