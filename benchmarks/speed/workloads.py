"""The work, as data: what is on the broker, and what the handler does with it."""

import math
from dataclasses import dataclass, replace
from typing import Literal

IO_SECONDS = 0.01
RETRY_WAIT = 0.1
BATCH_SIZE = 500
PUBLISH_RATE = 200
"""Messages a second while latency is measured."""

NUMBER = slice(5, 25)
"""Where a body has its number. In the latency workload that is the time of publishing, in nanoseconds."""
_BODY = b'{"n":%20d,"account":"acct-1234","cents":1999,"note":"%b"}'


@dataclass(frozen=True)
class Backlog:
    """Messages numbered from 0. All else about a message follows from its number."""

    count: int = 0
    size: int = 100
    sources: int = 1
    partitions: int = 8
    keys: int = 0
    """With keys, the messages of each must be handled in order, and one at a time."""
    hot: bool = False
    """Every second message has the same key."""
    tenants: int = 0

    def body(self, number: int) -> bytes:
        return _BODY % (number, b"x" * (self.size - _EMPTY))

    def key(self, number: int) -> int:
        if self.hot:
            return 0 if number % 2 else 1 + number // 2 % (self.keys - 1)
        return number % self.keys

    def tenant(self, number: int) -> int:
        return self.key(number) % self.tenants

    def log(self, number: int) -> int:
        """Which partition holds it, counting through those of all sources."""
        return (self.key(number) if self.keys else number) % (self.sources * self.partitions)


_EMPTY = len(_BODY % (0, b""))

Handler = Literal["empty", "model", "io", "def", "batch", "flaky"]
Mode = Literal["consume", "replay", "redrive", "latency", "idle"]


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    backlog: Backlog
    handler: Handler = "empty"
    mode: Mode = "consume"
    headline: bool = False
    # About a second's work for the fastest contender, which is the bare client.
    kafka: int = 800_000
    classic: int = 50_000
    quorum: int = 0
    """The backlog on each broker, or 0 where the workload is not run."""

    def on(self, broker: str, scale: float) -> Workload:
        count = math.ceil(getattr(self, broker) * scale)
        partitions = self.backlog.partitions if broker == "kafka" else 1
        return replace(self, backlog=replace(self.backlog, count=count, partitions=partitions))


_PLAIN = Backlog()
_KEYED = Backlog(keys=1000)
_TENANTS = Backlog(keys=1000, tenants=100)
_KEYED_ONLY = {"kafka": 500_000}
_KAFKA_ONLY = {**_KEYED_ONLY, "classic": 0}

WORKLOADS = [
    Workload("empty", "Empty handler, 100 B", _PLAIN, headline=True, quorum=40_000),
    Workload("tenants", "100 tenants, 1,000 keys", _TENANTS, headline=True, quorum=40_000, **_KEYED_ONLY),
    Workload("pydantic", "pydantic payload", _PLAIN, "model"),
    Workload("io", "10 ms of I/O, 1,000 keys", _KEYED, "io", headline=True, **_KEYED_ONLY),
    Workload("batch", f"Batches of {BATCH_SIZE}", _PLAIN, "batch"),
    Workload("def", "Plain def", _PLAIN, "def"),
    Workload("hot-key", "One key has half the messages", replace(_KEYED, hot=True), **_KEYED_ONLY),
    Workload("retries", "10% retried after 100 ms", _PLAIN, "flaky"),
    Workload("100kb", "100 KB bodies", Backlog(size=100_000), kafka=6000, classic=2000),
    Workload("1-partition", "1 partition, 1,000 keys", replace(_KEYED, partitions=1), **_KAFKA_ONLY),
    Workload("64-partitions", "64 partitions, 1,000 keys", replace(_KEYED, partitions=64), **_KAFKA_ONLY),
    Workload("10-keys", "10 keys", Backlog(keys=10), **_KAFKA_ONLY),
    Workload("100k-keys", "100,000 keys", Backlog(keys=100_000), **_KAFKA_ONLY),
    Workload("10-tenants", "10 tenants", Backlog(keys=10, tenants=10), **_KEYED_ONLY),
    Workload("100k-tenants", "100,000 tenants", Backlog(keys=100_000, tenants=100_000), **_KEYED_ONLY),
    Workload("latency", "Publish to start", _PLAIN, mode="latency", kafka=8, classic=8),
    Workload("idle", "Idle", _PLAIN, mode="idle", kafka=8, classic=8),
    Workload("replay", "Replay", _PLAIN, mode="replay"),
    Workload("redrive", "Redrive", _PLAIN, mode="redrive", kafka=60_000, classic=15_000),
    Workload("50-sources", "50 sources", Backlog(sources=50, partitions=1)),
]
