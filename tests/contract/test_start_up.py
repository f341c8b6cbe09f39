"""A broker that stalls or drops connections while a worker starts."""

import asyncio

import pytest

from tests.rigs import eventually, on
from tidegate import App
from tidegate.operations import channel

pytestmark = on("kafka", "rabbitmq")

# With the short timeouts below, this outlasts several requests.
OUTAGE = 3.5


def impatient(rig, proxy):
    return rig.broker(f"{proxy.url}?{'request_timeout' if rig.partitioned else 'heartbeat'}=1")


def interrupt(proxy, fault):
    getattr(proxy, fault)()
    asyncio.get_running_loop().call_later(OUTAGE, proxy.heal)


either_fault = pytest.mark.parametrize("fault", ["black_hole", "refuse"])


@either_fault
async def test_subscribing_outwaits_an_interruption(rig, fault):
    source, proxy = await rig.source(), await rig.proxy()
    await rig.produce(source, [b"waiting"])
    broker = impatient(rig, proxy)
    await broker.connect(rig.group)
    interrupt(proxy, fault)
    sink = await rig.subscribe(broker, source)
    await sink.saw(b"waiting")


@either_fault
async def test_a_starting_app_outwaits_an_interruption_and_hears_the_fleet_first(
    rig, fault, caplog, monkeypatch
):
    monkeypatch.setattr(channel, "_RETRY_AFTER", 0.1)
    source, proxy, handled = await rig.source(), await rig.proxy(), []
    await rig.produce(source, [b"waiting"])
    app = App(impatient(rig, proxy), group=rig.group)

    @app.lifespan
    async def once_connected():
        interrupt(proxy, fault)
        yield

    @app.handler(source)
    async def handle(body: bytes):
        handled.append(body)

    async with app.running():
        await eventually(lambda: handled, "the message")
    assert "The fleet channel cannot be read" not in caplog.text
