"""The rig of Kafka."""

import asyncio
import itertools
from urllib.parse import urlsplit

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete
from aiokafka.errors import GroupCoordinatorNotAvailableError, TopicAlreadyExistsError, for_code
from aiokafka.protocol.group import LeaveGroupRequest

from .base import Rig
from .waiting import eventually

_CHUNK = 10_000


class KafkaRig(Rig):
    kind = "kafka"

    async def crash(self, broker):
        await super().crash(broker)
        groups = [name for name, *_ in await self.admin.list_consumer_groups() if self.prefix in name]
        for group in groups:
            coordinator = await self.admin.find_coordinator(group)
            (reply,) = await self.admin.describe_consumer_groups([group], coordinator)
            for member in reply.to_object()["groups"][0]["members"]:
                await self.admin._send_request(LeaveGroupRequest(group, member["member_id"]), coordinator)

    async def source(self, partitions=1, name=None, config=None):
        name = name or self.name()

        async def created():
            reply = await self.admin.create_topics([NewTopic(name, partitions, 1, topic_configs=config)])
            ((_, code, *_),) = reply.topic_errors
            # Under ZooKeeper, a name stays taken for a moment after its topic has gone.
            if code and (for_code(code) is not TopicAlreadyExistsError or await self.exists(name)):
                raise for_code(code)(name)
            return not code

        await eventually(created, f"the creation of {name}")
        await eventually(lambda: self.exists(name), f"the topic {name}")
        return name

    async def unsettled(self, source, group=None):
        (topic,) = await self.admin.describe_topics([source])
        partitions = [TopicPartition(source, partition["partition"]) for partition in topic["partitions"]]
        async with AIOKafkaConsumer(bootstrap_servers=self._server) as consumer:
            starts = await consumer.beginning_offsets(partitions)
            ends = await consumer.end_offsets(partitions)
        commits = await self.admin.list_consumer_group_offsets(group or self.group, partitions=partitions)
        return sum(ends[each] - max(starts[each], commits[each].offset) for each in partitions)

    async def truncate(self, source):
        """Remove the records of a topic with one partition, as retention would."""
        await self.admin.delete_records({TopicPartition(source, 0): RecordsToDelete(-1)})

    async def exists(self, name):
        return name in await self.admin.list_topics()

    async def delete(self, name):
        await self.admin.delete_topics([name])

        async def gone():
            return not await self.exists(name)

        await eventually(gone, f"the deletion of {name}")

    async def _open(self):
        self._server = urlsplit(self.url).netloc
        self.admin = AIOKafkaAdminClient(bootstrap_servers=self._server)
        self._stack.push_async_callback(self.admin.close)
        await self.admin.start()
        await eventually(self._has_coordinator, "a group coordinator")
        # Idempotent, so that a retry while a new topic elects its leader keeps the order.
        self.producer = await self._stack.enter_async_context(
            AIOKafkaProducer(bootstrap_servers=self._server, enable_idempotence=True, retry_backoff_ms=20)
        )

    async def _has_coordinator(self):
        """A new cluster makes its offsets topic when it is first asked."""
        try:
            await self.admin.find_coordinator(self.group)
        except GroupCoordinatorNotAvailableError:
            return False
        return True

    async def _produce(self, source, records):
        while chunk := list(itertools.islice(records, _CHUNK)):
            sends = [
                await self.producer.send(
                    source,
                    body,
                    key,
                    timestamp_ms=None if timestamp is None else round(timestamp * 1000),
                    headers=list(headers),
                )
                for body, key, headers, timestamp in chunk
            ]
            await asyncio.gather(*sends)

    async def _clean(self):
        if topics := [name for name in await self.admin.list_topics() if self.prefix in name]:
            await self.admin.delete_topics(topics)
