"""Faults that last or repeat."""

from tests.contract.support import quiet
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
