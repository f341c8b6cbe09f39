"""Bare aiokafka: fetch, handle, commit. Fetch sizes are the defaults, 1 MiB a partition."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from .. import handlers
from ..job import Job
from ..workloads import BATCH_SIZE
from .tuning import AT_ONCE

_COMMIT_EVERY = 0.5


def run(job: Job) -> None:
    uvloop.run(_redrive(job) if job.workload.mode == "redrive" else _consume(job, job.sources))


async def _polls(job: Job, topics: list[str], size: int, group: str) -> AsyncIterator[list[Any]]:
    """A poll is committed only after the caller has come back for the next one."""
    async with AIOKafkaConsumer(
        *topics,
        bootstrap_servers=job.server,
        group_id=group,
        enable_auto_commit=False,
        auto_offset_reset="earliest",
    ) as consumer:
        due = 0.0
        while True:
            if polled := await consumer.getmany(timeout_ms=1000, max_records=size):
                yield [record for records in polled.values() for record in records]
                if time.monotonic() > due:
                    await consumer.commit()
                    due = time.monotonic() + _COMMIT_EVERY


async def _consume(job: Job, topics: list[str]) -> None:
    handle, by_hand = handlers.plain(job.workload), handlers.by_hand(job.workload)
    async for records in _polls(job, topics, AT_ONCE if job.waits else BATCH_SIZE, job.group):
        if job.waits:
            await asyncio.gather(*(by_hand(record.key, record.value) for record in records))
        elif job.workload.handler == "batch":
            await handlers.batch([record.value for record in records])
        else:
            for record in records:
                handle(record.value)


async def _redrive(job: Job) -> None:
    """Copy from a dead-letter topic, with confirms, to a topic that the same process handles."""
    assert job.spare
    async with (
        AIOKafkaProducer(bootstrap_servers=job.server, acks="all") as producer,
        asyncio.TaskGroup() as tasks,
    ):
        tasks.create_task(_consume(job, [job.spare]))
        async for records in _polls(job, job.sources, 2000, f"{job.group}-mover"):
            handlers.start_moving()
            await asyncio.gather(*[await producer.send(job.spare, each.value, each.key) for each in records])
