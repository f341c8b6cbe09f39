"""Faust on uvloop, with raw bodies, no web server and no leader topic.

An agent with `concurrency` keeps no order, so key order and retries are by hand.
"""

import asyncio
from typing import Any

import faust
import faust.transport.drivers.aiokafka
import uvloop

from .. import handlers
from ..job import Cannot, Job
from ..workloads import BATCH_SIZE

_CONCURRENCY = 1000


def run(job: Job) -> None:
    if job.workload.handler == "def":
        raise Cannot("agents are coroutines")
    if job.workload.mode == "redrive":
        raise Cannot("no redrive")
    uvloop.run(_main(job))


async def _main(job: Job) -> None:
    app = faust.App(
        job.group,
        broker=job.url,
        loop=asyncio.get_running_loop(),
        key_serializer="raw",
        value_serializer="raw",
        web_enabled=False,
        topic_disable_leader=True,
        topic_allow_declare=False,
        stream_recovery_delay=0,
    )
    handle, by_hand = handlers.plain(job.workload), handlers.by_hand(job.workload)

    async def serial(stream: Any) -> None:
        async for body in stream:
            handle(body)

    async def batched(stream: Any) -> None:
        async for bodies in stream.take(BATCH_SIZE, within=0.05):
            handlers.plain_batch(bodies)

    async def concurrent(stream: Any) -> None:
        async for key, body in stream.items():
            await by_hand(key, body)

    agent = concurrent if job.waits else batched if job.workload.handler == "batch" else serial
    app.agent(app.topic(*job.sources), concurrency=_CONCURRENCY if job.waits else 1)(agent)
    app.finalize()
    await app.start()
    await asyncio.Event().wait()
