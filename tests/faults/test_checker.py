"""The checker can fail: each guarantee is broken in a real worker, and the checker names it."""

import pytest

from .checker import Broken
from .scenario import BOTH, cases, scenario
from .script import FLOOD, Script, keyed

SABOTAGED = "tests.faults.sabotaged"


@scenario(*BOTH)
async def test_settling_before_the_handler_returns_is_found_as_loss(stage):
    await stage.open(partitions=1)
    (stage.folder / "sabotage").write_text("Nothing lost")
    sent = await stage.send(keyed(10, act="hang"))
    worker = await stage.start(module=SABOTAGED)
    await stage.started(*sent)
    await stage.running_for(worker, 2)
    stage.kill(worker)
    stage.switch("release")
    await stage.start()
    await stage.finished(await stage.send([Script()]))
    with pytest.raises(Broken, match="Nothing lost: 10 messages were neither handled nor parked"):
        await stage.check(patience=1)


TRAFFIC = {
    "Key order": keyed(20, keys=1, takes=0.2),
    "Bounded": keyed(100, takes=0.5, size=20_000),
    "Fair": keyed(2000, keys=2000, tenant=FLOOD, takes=0.02) + keyed(20, tenant="quiet"),
    "No false blame": keyed(1, act="fail"),
    "Explains": keyed(1, act="defer"),
}


@cases(*TRAFFIC)
@scenario("kafka")
async def test_a_broken_guarantee_is_named(stage, guarantee):
    await stage.open(
        partitions=1,
        tenants=True,
        module=SABOTAGED,
        dependency={"max_concurrency": 30, "adaptive": False},
        settings={"buffer_bytes": 200_000},
    )
    (stage.folder / "sabotage").write_text(guarantee)
    await stage.send(TRAFFIC[guarantee])
    await stage.start()
    with pytest.raises(Broken) as raised:
        await stage.check()
    assert list(raised.value.findings) == [guarantee]


@scenario("kafka")
async def test_a_pause_that_never_ends_is_found_as_a_wedge(stage):
    await stage.open(module=SABOTAGED)
    (stage.folder / "sabotage").write_text("Recovers")
    worker = await stage.start()
    await stage.until(lambda: worker.status.paused, "the pause")
    await stage.send(keyed(1))
    with pytest.raises(Broken, match="Recovers: nothing finished"):
        await stage.check(patience=1)
