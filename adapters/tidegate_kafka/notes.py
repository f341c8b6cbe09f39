"""Small facts that must outlast a group's offsets, kept under keys in the compacted state topic."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from pydantic import BaseModel, NonNegativeInt, ValidationError

from tidegate_kafka.cluster import Cluster
from tidegate_kafka.producer import Producer
from tidegate_kafka.protocol import Partition
from tidegate_kafka.records import scan

_FORMAT = "1/"


class Ranges(BaseModel):
    """Offsets of a topic, fixed once: where a group starts, or what a replay reads."""

    topic_id: str
    offsets: dict[int, tuple[NonNegativeInt, NonNegativeInt]]


class Notes:
    def __init__(self, cluster: Cluster, producer: Producer, partition: Partition) -> None:
        self._cluster = cluster
        self._producer = producer
        self._partition = partition
        self._read_to = 0

    async def read(self, prefix: str) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        if not await self._cluster.refresh([self._partition.topic]):
            return found
        async for records in scan(self._cluster, self._partition):
            for record in records:
                self._read_to = record.offset + 1
                key = (record.key or b"").decode(errors="replace")
                if not key.startswith(_FORMAT + prefix):
                    continue
                if record.value is None:
                    found.pop(key.removeprefix(_FORMAT), None)
                else:
                    found[key.removeprefix(_FORMAT)] = record.value
        return found

    async def newer(self, prefix: str) -> list[bytes]:
        """What has been written since the last reading, even if it was then erased. The topic must exist."""
        wanted, found = (_FORMAT + prefix).encode(), []
        async for records in scan(self._cluster, self._partition, start=self._read_to):
            for record in records:
                self._read_to = record.offset + 1
                if record.value is not None and (record.key or b"").startswith(wanted):
                    found.append(record.value)
        return found

    async def write(self, key: str, value: bytes | None) -> None:
        await self._producer.write(self._partition, (_FORMAT + key).encode(), value, codec=None)

    async def erase(self, keys: Iterable[str]) -> None:
        await asyncio.gather(*(self.write(key, None) for key in keys))

    async def ranges(self, key: str) -> Ranges | None:
        try:
            return Ranges.model_validate_json((await self.read(key)).get(key, b""))
        except ValidationError:
            return None

    async def fix(self, key: str, measure: Callable[[], Awaitable[Ranges]]) -> Ranges:
        """What is stored under the key, which is measured now if nothing is."""
        if (ranges := await self.ranges(key)) is None:
            ranges = await measure()
            await self.write(key, ranges.model_dump_json().encode())
        return ranges
