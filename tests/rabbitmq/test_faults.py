"""Faults that last or repeat."""

import asyncio

from tests.contract.support import Worker, quiet
from tests.rigs import eventually

from .support import on_classic


@on_classic
async def test_a_failed_reconnection_is_logged_once_for_each_cause(rig, caplog):
    proxy = await rig.proxy()
    await rig.broker(proxy.url).connect(rig.group)
    proxy.refuse()
    await eventually(lambda: "Cannot connect" in caplog.text, "the cause")
    await quiet()
    causes = [line for line in caplog.messages if "Cannot connect" in line]
    assert len(causes) == len(set(causes))


@on_classic
async def test_a_fault_at_the_start_of_every_epoch_backs_off(rig):
    class Faulty(Worker):
        def assigned(self, assignment):
            super().assigned(assignment)
            # The broker closes the channel for an ack that it did not ask for.
            assignment.intake.source.channel.ack(0, [999])
            starts.append(asyncio.get_running_loop().time())

    starts = []
    worker = await Faulty.start(rig, await rig.source())
    await worker.until(lambda: len(starts) == 6, "six epochs")
    assert starts[5] - starts[4] >= 1.6
