"""The rig of the embedded broker."""

from tidegate_memory import Memory

from .base import Rig


class MemoryRig(Rig):
    """Its adapters share the store of `memory`. One built from `url` would have a store of its own."""

    kind = "memory"

    def __init__(self, url="memory://"):
        super().__init__(url)
        self.memory = Memory(url)

    def broker(self, url=None):
        self._brokers.append(self.memory.twin())
        return self._brokers[-1]

    async def crash(self, broker):
        broker.crash()

    async def source(self, partitions=1, name=None):
        name = name or self.name()
        self.memory.create(name, partitions)
        return name

    async def unsettled(self, source, group=None):
        return self.memory.unsettled(source, group or self.group)

    async def exists(self, name):
        return name in await self.memory.sources()

    async def truncate(self, source):
        self.memory.truncate(source)

    delete = truncate

    async def _crashable(self):
        return self.broker()

    async def _open(self):
        pass

    async def _produce(self, source, records):
        for record in records:
            self.memory.append(source, *record)

    async def _clean(self):
        pass
