"""A broker in another zone or region, where round trips made one after another add up."""

from tests.contract.support import numbered

from .support import on_classic, worker_at

DELAY = 0.02


async def trips(proxy, step):
    """What the step returns, and how many round trips it took."""
    proxy.delay, before = DELAY, proxy.trips
    try:
        return await step, proxy.trips - before
    finally:
        proxy.delay = 0


@on_classic
async def test_the_queues_of_a_backlog_are_asked_together(rig):
    source, proxy = await rig.source(), await rig.proxy()
    await rig.produce(source, numbered(5))
    worker = await worker_at(rig, proxy.url, source, read_ahead=0)
    await worker.owning()
    backlog, count = await trips(proxy, worker.subscription.backlog())
    assert backlog == 5
    assert count <= 4
