"""Traffic through a seeded series of faults."""

import statistics
import time
from collections import Counter

from . import checker
from .script import flood, mixed

_FLOOD = 3000
_FLOOD_EVERY = 10
# The attempts outlast an outage, for a worker that has too few messages to recognize one.
_PLAN = {
    "tenants": True,
    "evicting": True,
    "threaded_every": 2,
    "attempts": 6,
    "dependency": {"max_concurrency": 64, "adaptive": False},
}


async def prepare(stage, random, source=None, **plan):
    """Open the stage, with a flood waiting. A running worker could drain it faster than it is sent."""
    await stage.open(source, **_PLAN, **plan)
    await _flood(stage, random)


async def _flood(stage, random):
    await stage.send(flood(random, _FLOOD, takes=0.4) + mixed(random, 200))


async def storm(stage, random, faults, wave):
    """Send `wave` messages before each fault, and inject it once they flow. Then check, and sum up."""
    began = time.monotonic()
    for number, fault in enumerate(faults):
        if number and number % _FLOOD_EVERY == 0:
            await _flood(stage, random)
        await stage.send(mixed(random, wave, keys=max(500, wave // 2), takes=min(0.05, 50 / wave)))
        await stage.progress(1)
        # Those that are to be parked never finish, and are fewer than 1 in 500.
        while len(stage.outstanding()) > 3 * wave + _FLOOD + len(stage.scripts) / 500:
            await stage.progress(wave // 10)
        with (stage.folder / "faults.log").open("a") as log:
            done = len(stage.account.first_finish)
            print(time.strftime("%X"), f"{time.monotonic():.3f}", fault.__name__, done, file=log)
        await fault(stage, random)
    await stage.check()
    shares = checker.flood_waits(stage)
    assert shares, "Nothing was sent behind a deep flood"
    assert any(worker.status.most_lanes for worker in stage.workers), "Nothing was set aside"
    print(
        f"{stage.rig.kind}: {len(stage.scripts):,} messages in {time.monotonic() - began:.0f} s,",
        f"{len(stage.parked):,} parked as scripted, {stage.account.repeats:,} repeats,",
        f"median wait behind a flood {statistics.median(shares):.0%} of it,",
        f"largest worker {max(worker.status.most_rss for worker in stage.workers) / 1e6:.0f} MB,",
        f"{len(faults)} faults: {dict(Counter(fault.__name__ for fault in faults))}",
    )
