"""Quix Streams, at least once. It is synchronous, and handles one message at a time.

Its check of the broker's health after each message is off, and librdkafka refills its queue without delay.
"""

from quixstreams import Application
from quixstreams.sinks import BatchingSink, SinkBatch

from .. import handlers
from ..job import Cannot, Job
from ..workloads import BATCH_SIZE


class _Batches(BatchingSink):
    """Quix gives a sink all that a partition had in one checkpoint."""

    def write(self, batch: SinkBatch) -> None:
        for items in batch.iter_chunks(BATCH_SIZE):
            handlers.plain_batch([item.value for item in items])


def run(job: Job) -> None:
    if job.waits:
        raise Cannot("each wait stops all messages")
    batches, redrive = job.workload.handler == "batch", job.workload.mode == "redrive"
    app = Application(
        job.server,
        consumer_group=job.group,
        auto_offset_reset="earliest",
        auto_create_topics=False,
        commit_every=10 * BATCH_SIZE if batches else 0,
        consumer_extra_config={"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 10 if redrive else 500},
        broker_availability_timeout=0,
        loglevel="WARNING",
    )

    def topic(name: str | None) -> object:
        return app.topic(name, value_deserializer="bytes", value_serializer="bytes")

    handled = [topic(name) for name in ([job.spare] if redrive else job.sources)]
    if redrive:
        app.dataframe(topic(job.sources[0])).update(lambda _: handlers.start_moving()).to_topic(handled[0])
    for frame in map(app.dataframe, handled):
        if batches:
            frame.sink(_Batches())
        else:
            frame.update(handlers.plain(job.workload))
    app.run()
