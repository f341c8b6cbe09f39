"""Commands whose broker is in another zone or region."""

from tests.rigs import on
from tidegate import App


@on("kafka")
async def test_a_check_looks_at_its_sources_together(rig):
    proxy = await rig.proxy()
    proxy.delay = 0.02
    app = App(proxy.url, group=rig.group)

    @app.handler([rig.name() for _ in range(20)])
    async def handle(body: bytes): ...

    assert len((await app.examine()).problems) == 20
    assert proxy.trips < 20
