"""What workers learn from each other's beats."""

import asyncio
import math
import random

from tests.rigs import eventually
from tidegate import Level
from tidegate.operations.member import Member
from tidegate.operations.wire import MOST_WORKERS, Beat

from .support import Team, now, numbered, virtual


def watching(app, reading):
    app.signal("pool", lambda: reading[0], dependency=app.dependencies["db"], elevated=1, degraded=2)
    return app


@virtual
async def test_a_level_reaches_the_others_and_does_not_outlive_its_cause(rig):
    async with Team(rig) as team:
        await team.source()
        reading = [0]
        workers = [await team.start(watching(team.app(), reading)), await team.start(), await team.start()]
        reading[0] = 2
        await eventually(lambda: {each.level for each in workers} == {Level.DEGRADED}, timeout=2)
        reading[0] = 0
        await eventually(lambda: {each.level for each in workers} == {Level.NORMAL}, timeout=8)


@virtual
async def test_a_dead_workers_level_is_forgotten(rig):
    async with Team(rig) as team:
        await team.source()
        sick, other = await team.start(watching(team.app(), [2])), await team.start()
        await eventually(lambda: other.level is Level.DEGRADED, timeout=2)
        await rig.crash(team.brokers[sick])
        await eventually(lambda: other.level is Level.NORMAL, timeout=8)


@virtual
async def test_background_work_pauses_for_another_workers_sake_and_only_then(rig):
    async with Team(rig, {"max_concurrency": 2}) as team:
        urgent, background = await team.source(), await team.source()
        await team.start(watching(team.app([urgent], priority="urgent"), [2]))
        for _ in range(2):
            await team.start(team.app([background], priority="background"))
        await rig.produce(background, numbered(3000))
        await asyncio.sleep(2)
        assert await team.rate(1, source=background) > 0
        await rig.produce(urgent, numbered(1000))
        await asyncio.sleep(2)
        assert await team.rate(2, source=background) == 0
        # If workers passed on what they heard, the wish would now go round for ever.
        await asyncio.sleep(15)
        assert await team.rate(1, source=background) > 0


@virtual
async def test_busy_replicas_hear_each_others_limits(rig):
    async with Team(rig) as team:
        await rig.produce(await team.source(2), numbered(300))
        team.work = lambda *_: asyncio.sleep(1)
        heard = []
        worker, _ = await team.start(), await team.start()
        worker.governor().bulkheads["db"].adaptive.hear = heard.extend
        await eventually(lambda: heard, timeout=5)


@virtual
async def test_idle_workers_send_one_small_beat_a_second(rig):
    async with Team(rig, {"rate": "200/s"}) as team:
        await team.source(4)
        for _ in range(4):
            await team.start()
        await asyncio.sleep(3)
        ends, beats = now() + 10, []
        async for key, value in (await rig.connect()).listen():
            if now() > ends:
                break
            beats += [value] if key else []
        assert 36 <= len(beats) <= 44
        assert max(map(len, beats)) < 300
        assert math.fsum(Beat.unpack(beat).uses["db"].claim.share for beat in beats[-4:]) <= 1


@virtual
async def test_workers_with_one_host_name_and_pid_have_names_of_their_own(rig, monkeypatch):
    monkeypatch.setattr("secrets.token_bytes", random.Random(0).randbytes)
    async with Team(rig) as team:
        await team.source()
        engine = (await team.start()).engine
        assert len({Member(engine, None).name for _ in range(MOST_WORKERS)}) == MOST_WORKERS
