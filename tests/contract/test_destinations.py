"""Sources and side destinations that are there, or are not."""

from tidegate.broker import Source
from tidegate.reasons import Reason

from .support import Worker, on_logs, on_servers


async def test_inspect_creates_nothing_and_subscribing_creates_the_rest(rig):
    source = Source(await rig.source(), ordered=True)
    broker = await rig.connect()
    before = await broker.inspect(source)
    assert (source.name, "ok") in [(each.name, each.status) for each in before]
    for each in before:
        assert await rig.exists(each.name) == (each.status == "ok")
        assert each.status == "ok" or each.needs

    await (await rig.subscribe(broker, source)).owning()
    after = await broker.inspect(source)
    assert {each.name for each in after} >= {each.name for each in before}
    assert [each for each in after if each.status != "ok"] == []


@on_servers
async def test_a_missing_source_is_reported_and_waited_for(rig):
    name = rig.name()
    worker = await Worker.start(rig, name)
    await worker.until(lambda: Reason.MISSING_SOURCE in worker.troubles, "a report")
    assert (name, "missing") in [
        (each.name, each.status) for each in await worker.broker.inspect(Source(name))
    ]
    assert not await rig.exists(name)

    await rig.source(name=name)
    await rig.produce(name, [b"at last"])
    await worker.saw(b"at last")
    await worker.until(lambda: not worker.troubles, "the end of the report")


async def test_a_missing_source_is_created_on_request(rig):
    worker = await Worker.start(rig, Source(rig.name(), create=True))
    await worker.owning()
    await worker.broker.publish(worker.source, b"first", None, [])
    await worker.saw(b"first")
    assert await rig.exists(worker.source)
    assert not worker.troubles


@on_logs
async def test_the_list_of_sources_leaves_out_every_groups_side_destinations(rig):
    source = await rig.source()
    await (await Worker.start(rig, source)).owning()
    stranger = await rig.connect(rig.new_group())
    assert [name for name in await stranger.sources() if rig.prefix in name] == [source]
