"""The rigs of RabbitMQ's classic and quorum queues."""

import asyncio
import itertools

import aio_pika
import pika
from pika.adapters.asyncio_connection import AsyncioConnection

from tidegate.broker import Source

from .base import Rig

_CHUNK = 2000


class RabbitMQRig(Rig):
    """Each source is a queue behind a fanout exchange of the same name, so any routing key reaches it."""

    kind = "rabbitmq"
    partitioned = False
    queue_type = "classic"

    async def source(self, partitions=1, name=None, arguments=None):
        name = name or self.name()
        async with self.connection.channel() as channel:
            arguments = {"x-queue-type": self.queue_type, **(arguments or {})}
            queue = await channel.declare_queue(name, durable=True, arguments=arguments)
            await queue.bind(await channel.declare_exchange(name, "fanout", durable=True, auto_delete=True))
        return name

    async def other_reader(self, source):
        name = await self.source()
        async with self.connection.channel() as channel:
            await (await channel.get_queue(name)).bind(source)
        return name, self.new_group()

    def name(self, hint="source"):
        name = super().name(hint)
        if hint != "group":
            self._names.append(name)
        return name

    async def unsettled(self, source, group=None):
        async with self.connection.channel() as channel:
            queue = await channel.declare_queue(source, passive=True)
        return queue.declaration_result.message_count

    async def exists(self, name):
        try:
            await self.unsettled(name)
        except aio_pika.exceptions.ChannelNotFoundEntity:
            return False
        return True

    async def delete(self, name):
        async with self.connection.channel() as channel:
            await channel.queue_delete(name)

    async def subscribe(self, broker, source, *args, **options):
        if isinstance(source, Source) and source.replay:
            self._replays.append(source)
        return await super().subscribe(broker, source, *args, **options)

    async def _open(self):
        self._names = []
        self._replays = []
        self._serials = itertools.count()
        self.connection = await self._stack.enter_async_context(await aio_pika.connect(self.url))

    async def _produce(self, source, records):
        """With pika, which is three times as fast. Each message gets a `message_id` of its own."""
        events = asyncio.Queue()

        def failed(_, error):
            events.put_nowait(error)

        async def event():
            if isinstance(found := await events.get(), Exception):
                raise found
            return found

        connection = AsyncioConnection(
            pika.URLParameters(self.url), events.put_nowait, failed, failed, asyncio.get_running_loop()
        )
        await event()
        try:
            connection.channel(on_open_callback=events.put_nowait)
            channel = await event()
            channel.add_on_close_callback(failed)
            channel.tx_select(events.put_nowait)
            await event()
            while chunk := list(itertools.islice(records, _CHUNK)):
                for body, key, headers, timestamp in chunk:
                    properties = pika.BasicProperties(
                        delivery_mode=2,
                        message_id=f"{self.prefix}-{next(self._serials)}",
                        headers=dict(headers) or None,
                        timestamp=None if timestamp is None else int(timestamp),
                    )
                    channel.basic_publish(source, key or b"", body or b"", properties)
                channel.tx_commit(events.put_nowait)
                await event()
        finally:
            if connection.is_open:
                connection.close()
                while not connection.is_closed:
                    await events.get()

    async def _clean(self):
        # AMQP cannot list queues, so ask the adapter which ones these sources need.
        queues = set(self._names)
        # A group has queues of its own even when the test made no source.
        sources = [Source(name, ordered=True) for name in self._names or [self.prefix]] + self._replays
        for group in self.groups:
            broker = await self.connect(group)
            try:
                for source in sources:
                    queues |= {each.name for each in await broker.inspect(source) if each.status != "missing"}
            finally:
                await broker.close()
        await asyncio.gather(*map(self.delete, queues))


class QuorumRig(RabbitMQRig):
    kind = "quorum"
    queue_type = "quorum"
