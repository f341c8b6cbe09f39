"""Parking that is missing, and outages that must not lead to it."""

from tidegate.broker import side_name

from .ledger import Kind
from .scenario import BOTH, ordered_or_not, scenario
from .script import Script, keyed


@scenario(*BOTH)
async def test_a_message_is_parked_even_after_its_parking_was_deleted(stage):
    await stage.open()
    worker = await stage.start()
    await stage.finished(await stage.send(keyed(10)))
    await stage.rig.delete(side_name(stage.source, stage.rig.group, "parked"))
    (rejected,) = await stage.send([Script("key", act="reject")])
    # It releases its key only once it is parked.
    await stage.finished(await stage.send([Script("key")]))
    await stage.check()
    assert list(stage.parked) == [rejected]
    assert len(stage.ledger.events(Kind.STARTED, rejected)) == 1
    assert len(worker.output().splitlines()) < 20


@ordered_or_not
@scenario(*BOTH)
async def test_an_outage_that_outlives_a_worker_parks_and_charges_nothing(stage, ordered):
    await stage.open(ordered=ordered, attempts=2)
    first = await stage.start()
    await stage.send(keyed(2000, takes=0.02))
    await stage.progress(100)
    stage.switch("outage")
    # Those take half a second, and may all be done.
    await stage.send(keyed(500, takes=0.02))
    await stage.until(lambda: first.status.breaker_open, "the breaker to open")
    await stage.terminate(first)
    second = await stage.start()
    await stage.until(lambda: second.status.breaker_open, "the next worker's breaker to open")
    await stage.running_for(second, 3)
    stage.switch("outage", False)
    await stage.check()
    assert not stage.account.overcharged
