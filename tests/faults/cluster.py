"""Three nodes of a broker, and the fault of losing the one that leads the source."""

import asyncio
import contextlib
import re

from tests.brokers import NativeKafka, NativeRabbitMQ
from tests.brokers.ports import HOST
from tests.rigs import open_rig

from . import faults
from .script import keyed
from .stage import Stage


class Cluster:
    """A stage's `server`."""

    def __init__(self, kind, stack):
        self.nodes = []
        for _ in range(3):
            peer = self.nodes[0] if self.nodes else None
            self.nodes.append(NativeKafka() if kind == "kafka" else NativeRabbitMQ(peer=peer))
            stack.callback(self.nodes[-1].close)
        self.start = self._start_kafka if kind == "kafka" else self._start_rabbitmq

    def _start_kafka(self):
        voters = ",".join(f"{number}@{HOST}:{node.controller_port}" for number, node in enumerate(self.nodes))
        for number, node in enumerate(self.nodes):
            node.settings |= {
                "node.id": number,
                "controller.quorum.voters": voters,
                "offsets.topic.replication.factor": 3,
                "min.insync.replicas": 2,
            }
            node.start(wait=False)
        for node in self.nodes:
            node.wait_until_ready()

    def _start_rabbitmq(self):
        for node in self.nodes:
            node.start()
        for node in self.nodes[1:]:
            node.ctl("join_cluster", self.nodes[0].node)


@contextlib.asynccontextmanager
async def clustered(kind):
    async with contextlib.AsyncExitStack() as stack:
        cluster = Cluster(kind, stack)
        await asyncio.to_thread(cluster.start)
        rig = await stack.enter_async_context(open_rig(kind, cluster.nodes[0].url))
        yield await stack.enter_async_context(Stage(rig, cluster))


async def replicated_source(rig):
    """A quorum queue has three members by default."""
    if not rig.partitioned:
        return await rig.source()
    from aiokafka.admin import NewTopic

    await rig.admin.create_topics([NewTopic(name := rig.name(), 4, 3)])
    return name


async def leader(stage):
    nodes = stage.server.nodes
    if stage.rig.partitioned:
        (topic,) = await stage.rig.admin.describe_topics([stage.source])
        return nodes[next(each["leader"] for each in topic["partitions"] if each["partition"] == 0)]
    listing = await asyncio.to_thread(nodes[0].ctl, "list_queues", "name", "leader")
    name = re.search(rf"^{stage.source}\s+(\S+)", listing, re.MULTILINE)[1]
    return next(node for node in nodes if node.node == name)


async def lose_leader(stage, random):
    """On Kafka work goes on while the node is down. An ordered queue may wait for it, and say so."""
    node = await leader(stage)
    with stage.disturbing(*stage.live):
        sent = await stage.send(keyed(5000, keys=500, tenant="steady", takes=0.1))
        await stage.finished(sent[:100])
        await asyncio.to_thread(node.kill)
        assert not all(map(stage.account.update().first_finish.get, sent)), "The traffic ended too soon"
        if stage.rig.partitioned:
            await stage.finished(sent)
        else:
            await stage.until(
                lambda: (
                    all(map(stage.account.first_finish.get, sent))
                    or any("has another consumer" in worker.output() for worker in stage.live)
                ),
                "the work to finish, or a report",
            )
        await asyncio.to_thread(node.start)
        await faults.reconnect(stage.rig)
        await stage.finished(sent)
