"""Tidegate with its default settings and the metrics port on, started as `tidegate run` starts it."""

import asyncio
import importlib
from typing import Any

from tenacity import wait_fixed

from tidegate import App, Park, Retry
from tidegate.broker import Source
from tidegate.cli.loading import log_to_stderr, run_async

from .. import handlers
from ..job import Job
from ..workloads import BATCH_SIZE, RETRY_WAIT

# Tidegate imports these on first use, which would be once for each job.
for _module in ("uvloop", "tidegate_kafka.broker", "tidegate_rabbitmq.broker", "tidegate.telemetry.port"):
    importlib.import_module(_module)


def run(job: Job) -> None:
    app = App(job.url, group=job.group, metrics="127.0.0.1:0")
    log_to_stderr("warning")
    run_async({"replay": _replay, "redrive": _redrive}.get(job.workload.mode, _consume)(app, job))


async def _consume(app: App, job: Job) -> None:
    workload = job.workload
    options: dict[str, Any] = {}
    if job.ordered:
        options["order_by"] = "key"
    if workload.backlog.tenants:
        options["tenant"] = "header:tenant"
    if workload.handler == "batch":
        options["batch_size"] = BATCH_SIZE
    if workload.handler == "flaky":
        options["retry"] = Retry(wait=wait_fixed(RETRY_WAIT))
    special = {"model": handlers.typed, "batch": handlers.batch, "def": handlers.plain(workload)}
    app.handler(job.sources, **options)(special.get(workload.handler) or handlers.coroutine(workload))
    if len(job.sources) > 1:
        await _create_side_destinations(app, job)
    await app.run()


async def _create_side_destinations(app: App, job: Job) -> None:
    """A first start creates them. That is start-up, but the first source would start the clock during it."""
    from tests.rigs import RecordingSink

    async with app.connected() as broker:
        await asyncio.gather(*(broker.subscribe(Source(name), RecordingSink()) for name in job.sources))


async def _replay(app: App, job: Job) -> None:
    """On Kafka the topic's past, and on RabbitMQ a backlog queue."""
    (backlog,) = job.sources
    source, queue = (job.spare, backlog) if job.spare else (backlog, None)
    app.handler(source)(handlers.coroutine(job.workload))
    await app.replay(source, queue=queue)


async def _redrive(app: App, job: Job) -> None:
    """Parks the whole backlog, off the clock, and redrives it to the same worker."""
    (source,) = job.sources
    handle, parking = handlers.coroutine(job.workload), True

    @app.handler(source)
    async def park_and_then_handle(body: bytes) -> None:
        if parking:
            raise Park
        await handle(body)

    async with app.running():
        assert app.engine
        counts = app.engine.intakes[source].tally.counts
        while sum(n for (action, _), n in counts.items() if action == "parked") < job.workload.backlog.count:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        parking = False
        await app.redrive(source, on_progress=lambda _: handlers.start_moving())
        await asyncio.Event().wait()
