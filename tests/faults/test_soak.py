"""The long runs. With `-s`, each prints what it went through."""

import os
from random import Random

import pytest

from . import faults
from .cluster import clustered, lose_leader, replicated_source
from .scenario import scenario
from .storm import prepare, storm

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]
SEED = os.environ.get("SOAK_SEED", "1")


async def million(stage, ordered):
    random = Random(f"{SEED} {stage.rig.kind}")
    series = faults.ON_WORKERS * 13 + (faults.on_broker(stage) * 5)[:9]
    random.shuffle(series)
    await prepare(stage, random, ordered=ordered, proxied=True)
    await faults.declare_lanes(stage)
    await stage.start()
    await stage.start()
    await storm(stage, random, series, wave=10_000)


@scenario("kafka", "quorum", own_broker={})
async def test_a_million_ordered_messages_through_a_hundred_faults(stage):
    await million(stage, ordered=True)


@scenario("rabbitmq", own_broker={})
async def test_a_million_unordered_messages_through_a_hundred_faults(stage):
    await million(stage, ordered=False)


@pytest.mark.parametrize(
    "kind",
    [pytest.param("kafka", marks=pytest.mark.kafka), pytest.param("quorum", marks=pytest.mark.rabbitmq)],
)
async def test_a_cluster_of_three_loses_its_leader_three_times(kind):
    async with clustered(kind) as stage:
        random = Random(SEED)
        await prepare(stage, random, await replicated_source(stage.rig), options={})
        # An AMQP URL names one node, so on RabbitMQ each node gets a worker.
        for node in stage.server.nodes:
            await stage.start(url=node.url)
        await storm(stage, random, [lose_leader] * 3, wave=5000)
