"""Three nodes, which die or stop and take leaders and the coordinator with them."""

import asyncio
import contextlib

import pytest
from aiokafka.admin import NewTopic

from tests.brokers import NativeKafka
from tests.brokers.ports import HOST
from tests.contract.support import FAILED, firsts
from tests.rigs import RecordingSink, eventually, open_rig
from tidegate.broker import Source
from tidegate.errors import BrokerError
from tidegate.reasons import Reason
from tidegate_kafka import Kafka

from .support import start

pytestmark = [pytest.mark.kafka, pytest.mark.soak, pytest.mark.timeout(600)]

KEYS = [b"%d" % number for number in range(12)]


@pytest.fixture
def nodes():
    with contextlib.ExitStack() as stack:
        nodes = [NativeKafka() for _ in range(3)]
        voters = ",".join(f"{number}@{HOST}:{node.controller_port}" for number, node in enumerate(nodes))
        for number, node in enumerate(nodes):
            stack.callback(node.close)
            node.settings |= {
                "node.id": number,
                "controller.quorum.voters": voters,
                "offsets.topic.replication.factor": 3,
                "min.insync.replicas": 2,
                "broker.session.timeout.ms": 4000,
                "broker.heartbeat.interval.ms": 500,
            }
            node.start(wait=False)
        for node in nodes:
            node.wait_until_ready()
        yield nodes


async def insist(call):
    while True:
        with contextlib.suppress(BrokerError):
            return await call()
        await asyncio.sleep(0.1)


class Retrier(RecordingSink):
    """Finishes each message at once, and also sends every tenth round the delay topic."""

    def __init__(self, finished, copies, tasks):
        super().__init__()
        self.finished, self.copies, self.tasks = finished, copies, tasks

    def deliver(self, messages, lane=None):
        for message in messages:
            if message.history and message.history.attempts:
                self.copies.add((message.key, int(message.body)))
            else:
                self.finished.append((message.key, int(message.body)))
                if int(message.body) % 10 == 0:
                    self.tasks.create_task(self.retry(self.assignment, message))
                    continue
            self.assignment.settle(message)

    async def retry(self, assignment, message):
        async def attempt():
            if assignment is self.assignment:
                await assignment.delay(message, FAILED, 1)
                assignment.settle(message)

        await insist(attempt)


async def test_losing_each_node_in_turn_loses_and_reorders_nothing(nodes):
    url = "kafka://" + ",".join(f"{HOST}:{node.port}" for node in nodes)
    brokers = [Kafka(url, partitions=6) for _ in range(2)]
    finished, copies, sent = [], set(), dict.fromkeys(KEYS, 0)
    sinks, sending = [], True

    async def send(key):
        while sending:
            await insist(lambda: brokers[0].publish("orders", b"%d" % sent[key], key, []))
            sent[key] += 1
            await asyncio.sleep(0.02)

    async def every_key_moves():
        goals = {(key, count + 20) for key, count in sent.items()}
        await eventually(lambda: goals <= set(finished), "every key to move", timeout=90)

    async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        for broker in brokers:
            await broker.connect("billing")
            stack.push_async_callback(broker.close)
            sinks.append(Retrier(finished, copies, tasks))
            (await broker.subscribe(Source("orders", create=True), sinks[-1])).resize(1000)
        senders = [tasks.create_task(send(key)) for key in KEYS]
        for node in nodes:
            await every_key_moves()
            await asyncio.to_thread(node.kill)
            await every_key_moves()
            await asyncio.to_thread(node.start)
        await every_key_moves()
        sending = False
        await asyncio.wait(senders)
        expected = [(key, number) for key in KEYS for number in range(sent[key])]
        delayed = {each for each in expected if each[1] % 10 == 0}
        await eventually(lambda: set(finished) == set(expected) and copies == delayed, "the rest", timeout=90)
        await eventually(lambda: not any(sink.troubles for sink in sinks), "the end of all trouble")
    assert sorted(firsts(finished), key=lambda each: KEYS.index(each[0])) == expected


async def test_a_partition_that_loses_its_leader_is_reported_until_it_has_one(nodes):
    async with open_rig("kafka", nodes[0].url) as rig:
        await rig.admin.create_topics([NewTopic(source := rig.name(), 3, 1)])
        sink = await start(rig, source, "replication_factor=3")
        await sink.owning()
        await asyncio.to_thread(nodes[2].stop)
        await sink.until(lambda: "has no leader" in sink.troubles.get(Reason.UNREADABLE, ""), "a report")
        await asyncio.to_thread(nodes[2].start)
        await sink.until(lambda: not sink.troubles, "the end of the report")


async def test_a_topic_that_is_created_while_a_node_is_down_gets_three_replicas(nodes):
    await asyncio.to_thread(nodes[2].stop)
    async with open_rig("kafka", nodes[0].url) as rig:
        await (await rig.connect()).broadcast("key", b"value", keep=True)
        (topic,) = await rig.admin.describe_topics([f"tidegate.{rig.group}.fleet"])
    assert len(topic["partitions"][0]["replicas"]) == 3
