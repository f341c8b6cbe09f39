"""A lost connection is not a death."""

from tests.rigs import eventually
from tidegate import App

from .support import on_classic

pytestmark = on_classic


async def test_a_message_that_waits_to_be_parked_through_lost_connections_is_no_killer(rig, monkeypatch):
    monkeypatch.setattr("tidegate_rabbitmq.connector._SHORT_LIFE", 0)
    source, proxy, runs = await rig.source(), await rig.proxy(), []
    app = App(rig.broker(proxy.url), group=rig.group, grace=0)

    def refuse(body):
        runs.append(body)
        raise ValueError

    @app.handler(source, decoder=refuse)
    async def handle(body: int): ...

    async with app.running():
        intake = app.engine.intakes[source]
        intake.settlement.budget = -1e9
        await rig.produce(source, [b"x"])
        for count in range(1, 6):
            await eventually(lambda count=count: len(runs) >= count, f"run {count}", 10)
            proxy.cut()
        intake.settlement.budget = 1
        await eventually(lambda: intake.tally.counts)
        assert list(intake.tally.counts) == [("parked", "invalid")]
