"""The topics that a process publishes to, whose metadata is kept fresh while they are in use."""

import asyncio
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from tidegate_kafka.cluster import Cluster
from tidegate_kafka.tasks import persist

# How long a topic that someone has just created may take to show.
_NEW_TOPIC_PATIENCE = 0.5
# As in Java's producer. Forgetting costs the next publish one look-up.
_IDLE = 300.0


@dataclass
class _Target:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    callers: int = 0
    used_at: float = 0.0
    watched: bool = False


class Targets:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._targets: OrderedDict[str, _Target] = OrderedDict()
        """The one that has been idle longest comes first."""

    async def size(self, topic: str) -> int:
        """How many partitions it has. Calls for one topic return in the order in which they came."""
        now = time.monotonic()
        if (target := self._targets.get(topic)) is None:
            target = self._targets[topic] = _Target()
        self._targets.move_to_end(topic)
        target.used_at = now
        target.callers += 1
        try:
            self._forget(now - _IDLE)
            async with target.lock:
                if not target.watched or topic not in self._cluster.topics:
                    patience = now + _NEW_TOPIC_PATIENCE - time.monotonic()
                    await persist(lambda: self._look_up(topic, target), patience)
        finally:
            target.callers -= 1
        return len(self._cluster.topic(topic).leaders)

    async def _look_up(self, topic: str, target: _Target) -> None:
        await self._cluster.refresh([topic])
        self._cluster.topic(topic)
        if not target.watched:
            target.watched = True
            self._cluster.watched[topic] += 1

    def _forget(self, before: float) -> None:
        while not (oldest := next(iter(self._targets.values()))).callers and oldest.used_at < before:
            topic, _ = self._targets.popitem(last=False)
            self._cluster.forget(topic, watched=oldest.watched)
