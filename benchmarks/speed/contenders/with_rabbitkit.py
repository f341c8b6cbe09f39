"""rabbitkit: its sync broker, which is the faster, and its async one on uvloop where the work waits.

Its retries wait whole seconds in delay queues, so those and key order are by hand.
"""

import asyncio
import logging
import threading
import warnings
from typing import Any

import structlog
import uvloop
from rabbitkit import (
    AckPolicy,
    AsyncBroker,
    ConnectionConfig,
    RabbitConfig,
    RabbitMessage,
    SyncBroker,
    TopologyMode,
)
from rabbitkit.dlq import DLQInspector
from rabbitkit.sync.transport import SyncTransport

from .. import handlers
from ..job import Job
from ..workloads import BATCH_SIZE
from .tuning import ACK_EVERY, prefetch


def run(job: Job) -> None:
    # It warns of each message that a handler leaves to be acked later.
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "Starting a single-worker")
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR), cache_logger_on_first_use=True
    )
    config = RabbitConfig(connection=ConnectionConfig.from_url(job.url), topology_mode=TopologyMode.MANUAL)
    if job.waits:
        uvloop.run(_concurrent(job, config))
    else:
        _serial(job, config)


def _serial(job: Job, config: RabbitConfig) -> None:
    broker, handle = SyncBroker(config), handlers.plain(job.workload)
    queues = [job.spare] if job.workload.mode == "redrive" else job.sources
    if job.workload.mode == "redrive":
        threading.Thread(target=_redrive, args=(job, config), daemon=True).start()

    def subscribe(queue: Any) -> None:
        bodies: list[bytes] = []

        def ack_up_to(message: RabbitMessage) -> None:
            # It offers no public way to the channel. Its own ack for each message takes more CPU.
            broker._transport._consumer_channels[queue].basic_ack(message.delivery_tag, multiple=True)

        def serial(message: RabbitMessage) -> None:
            handle(message.body)
            if message.delivery_tag % ACK_EVERY == 0:
                ack_up_to(message)

        def batched(message: RabbitMessage) -> None:
            bodies.append(message.body)
            if len(bodies) == BATCH_SIZE:
                handlers.plain_batch(bodies)
                bodies.clear()
                ack_up_to(message)

        function = batched if job.workload.handler == "batch" else serial
        broker.subscriber(queue, ack_policy=AckPolicy.MANUAL, prefetch_count=prefetch(job))(function)

    for queue in queues:
        subscribe(queue)
    broker.run()


async def _concurrent(job: Job, config: RabbitConfig) -> None:
    broker, by_hand = AsyncBroker(config), handlers.by_hand(job.workload)

    @broker.subscriber(job.sources[0], prefetch_count=prefetch(job))
    async def concurrent(message: RabbitMessage) -> None:
        await by_hand(message.routing_key, message.body)

    await broker.start()
    await asyncio.Event().wait()


def _redrive(job: Job, config: RabbitConfig) -> None:
    transport = SyncTransport(config.connection)
    transport.connect()
    handlers.start_moving()
    DLQInspector(transport).replay(job.sources[0], target_queue=job.spare, target_exchange="")
