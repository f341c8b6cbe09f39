"""Settings that several contenders share."""

from ..job import Job

AT_ONCE = 4000
"""Messages held where the work waits: enough to keep 1,000 keys busy, beside the retries not yet due."""
ACK_EVERY = 200
"""One ack covers this many deliveries, where they finish in order."""
UNCONFIRMED = 200
"""Publishes in flight on aio-pika, whose cost for each confirm grows with their number."""


def prefetch(job: Job) -> int:
    """For each queue. Ten acks' worth in all keeps the broker sending while acks are on their way."""
    return AT_ONCE if job.waits else max(10 * ACK_EVERY // len(job.sources), ACK_EVERY)
