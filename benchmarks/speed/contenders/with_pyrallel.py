"""pyrallel-consumer's async engine on uvloop, with its own key order and retries."""

import asyncio
import logging
from typing import Any

import uvloop
from pyrallel_consumer.config import ExecutionConfig, KafkaConfig, ParallelConsumerConfig
from pyrallel_consumer.consumer import PyrallelConsumer

from .. import handlers
from ..job import Cannot, Job
from ..workloads import RETRY_WAIT

# With polls of 500, the I/O workload takes three times the CPU.
_POLL = 64


def run(job: Job) -> None:
    if job.workload.handler == "batch":
        raise Cannot("no batches")
    if job.workload.handler == "def":
        raise Cannot("a plain def runs only in other processes")
    if job.workload.mode == "redrive":
        raise Cannot("no redrive")
    logging.disable()  # It logs a traceback for each failed attempt.
    uvloop.run(_main(job))


async def _main(job: Job) -> None:
    handle = handlers.coroutine(job.workload)

    async def worker(item: Any) -> None:
        await handle(item.payload)

    execution = ExecutionConfig(
        max_in_flight=1000,
        retry_backoff_ms=round(RETRY_WAIT * 1000),
        retry_jitter_ms=0,
    )
    parallel = ParallelConsumerConfig(
        # A poll waits until it is full, so at low load the smallest is the quickest.
        poll_batch_size=1 if job.workload.mode == "latency" else _POLL,
        ordering_mode="key_hash" if job.ordered else "unordered",
        # It wakes the scheduler on each completion, which only costs time where polls follow at once.
        strict_completion_monitor_enabled=job.waits or job.workload.mode == "latency",
        execution=execution,
    )
    for topic in job.sources:  # A consumer takes one topic.
        config = KafkaConfig(
            BOOTSTRAP_SERVERS=job.server, CONSUMER_GROUP=f"{job.group}-{topic}", parallel_consumer=parallel
        )
        await PyrallelConsumer(config, worker, topic).start()
    await asyncio.Event().wait()
