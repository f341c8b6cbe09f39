"""A leader that answers everything but fetches."""

from tests.rigs.proxy import Proxy
from tidegate.reasons import Reason
from tidegate_kafka import fetcher

FETCH = (1).to_bytes(2)


class FetchCutter(Proxy):
    cutting = False

    async def _pipe(self, read, reader, writer, line, *rest):
        async def read_or_cut(reader):
            data = await read(reader)
            return b"" if self.cutting and line is self._up and data[4:6] == FETCH else data

        await super()._pipe(read_or_cut, reader, writer, line, *rest)


async def test_fetches_that_keep_failing_are_reported_until_one_works(rig, monkeypatch):
    monkeypatch.setattr(fetcher, "_PATIENCE", 0.5)
    source = await rig.source()
    await rig.produce(source, [b"waiting"])
    async with FetchCutter(rig.url) as proxy:
        broker = rig.broker(proxy.url)
        await broker.connect(rig.group)
        sink = await rig.subscribe(broker, source, read_ahead=0)
        await sink.owning()
        proxy.cutting = True
        sink.subscription.resize(10)
        await sink.until(lambda: f":{proxy.port}" in sink.troubles.get(Reason.UNREADABLE, ""), "a report")
        assert not sink.messages
        proxy.cutting = False
        await sink.saw(b"waiting")
        await sink.until(lambda: not sink.troubles, "the end of the report")
        await broker.close()
