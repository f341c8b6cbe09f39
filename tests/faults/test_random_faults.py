from random import Random

from . import faults
from .scenario import REAL, ordered_or_not, scenario
from .storm import prepare, storm


@scenario(*REAL, own_broker={}, soak=["rabbitmq"])
async def test_the_guarantees_hold_through_faults_of_the_broker(stage):
    random = Random(1)
    await prepare(stage, random)
    await faults.declare_lanes(stage)
    # A quorum queue that the worker declared in the half second before a crash would come back unusable.
    await stage.running_for(await stage.start(), 1.5)
    await storm(stage, random, faults.on_broker(stage), wave=1000)


@ordered_or_not
@scenario(*REAL, soak=["kafka-unordered", "rabbitmq-unordered"])
async def test_the_guarantees_hold_through_faults_of_the_workers(stage, ordered):
    random = Random(f"{stage.rig.kind} {ordered}")
    await prepare(stage, random, ordered=ordered, proxied=True)
    await stage.start(wait=False)
    await stage.start()
    await storm(stage, random, random.sample(faults.ON_WORKERS, len(faults.ON_WORKERS)), wave=600)
