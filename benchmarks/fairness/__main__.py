"""Runs the named scenarios, or all, on each broker, and prints a line for each."""

import argparse
import asyncio
import itertools
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.brokers import running
from tests.rigs import eventually, open_rig

from .stage import MARKERS, PARTITIONS, Stage, record

FLOOD = 100_000
JOINING = 6
"""Seconds for a worker to start, and for the group to rebalance."""


async def load(stage, floods=1, count=FLOOD, keyed=False):
    records = (record(f"flood{n % floods}", n // floods, keyed=keyed) for n in range(count))
    await stage.rig.produce(stage.source, records)
    await mark(stage, "marker")


async def mark(stage, name):
    await stage.rig.produce(stage.source, [record(name, number, 0, keyed=True) for number in range(MARKERS)])


async def behind(stage, *, ordered=False):
    await stage.start(ordered=ordered)
    passing = await stage.passed("marker")
    await asyncio.sleep(1)
    p99, use = await stage.quiet(8)
    return f"passed in {passing:.1f} s; quiet p99 {p99 * 1000:.0f} ms; dependency {use:.0%} used"


async def one_flood(stage):
    await load(stage)
    return await behind(stage)


async def three_floods(stage):
    await load(stage, floods=3)
    return await behind(stage)


async def endless_flood(stage):
    async def pour():
        for first in itertools.count(FLOOD, 200):
            await stage.rig.produce(stage.source, [record("flood0", first + n) for n in range(200)])
            await asyncio.sleep(0.1)

    await load(stage)
    pouring = asyncio.create_task(pour())
    try:
        return await behind(stage)
    finally:
        pouring.cancel()


async def ordered_with_restarts(stage):
    # Order holds within a partition, so an account's messages must share one.
    await load(stage, keyed=True)
    lines = [await behind(stage, ordered=True)]

    async def restart(*, kill):
        await stage.stop(kill=kill)
        await stage.start(ordered=True)

    async def join():
        await stage.start(ordered=True)
        await asyncio.sleep(JOINING)

    changes = {
        "a clean restart": lambda: restart(kill=False),
        "kill -9": lambda: restart(kill=True),
        "a second worker joined": join,
        "the first left": stage.stop,
    }
    for round_, (how, change) in enumerate(changes.items(), 1):
        before = stage.repeats()
        await change()
        await mark(stage, f"marker{round_}")
        await stage.passed(f"marker{round_}")
        await asyncio.sleep(1)
        p99, _ = await stage.quiet(4, first=1000 * round_)
        lines.append(f"after {how}: {stage.repeats() - before} repeated, quiet p99 {p99 * 1000:.0f} ms")
    return "; ".join([*lines, f"{stage.out_of_order()} out of order"])


async def weights(stage):
    costs = {"a": 0.01, "b": 0.1, "c": 0.01}
    await stage.rig.produce(stage.source, (record(t, n, costs[t]) for t in costs for n in range(15_000)))
    await mark(stage, "marker")
    await stage.start(TIDEGATE_TENANTS__B__WEIGHT="2", TIDEGATE_TENANTS__C__WEIGHT="4")
    await stage.passed("marker")
    began = time.time() + 2
    await asyncio.sleep(10)
    spent = Counter()
    for one in stage.finishes():
        spent[one.tenant] += one.in_handler if one.at > began else 0
    return "handler time " + " : ".join(f"{7 * spent[tenant] / spent.total():.2f}" for tenant in costs)


async def lone_backlog(stage):
    await load(stage, count=20_000)
    await stage.start()
    await eventually(stage.finishes)
    await asyncio.sleep(10)
    first = stage.finishes()[0].at
    return f"dependency {stage.use(first, first + 10):.0%} used over the first 10 s"


async def million_flood(stage):
    await load(stage, count=1_000_000)
    await stage.start()
    passing = await stage.passed("marker")
    return f"passed in {passing:.0f} s; peak memory {stage.peak_memory / 1e6:.0f} MB"


async def many_tenants(stage):
    await stage.rig.produce(stage.source, (record(f"tenant{n}", n, 0) for n in range(100_000)))
    await mark(stage, "marker")
    await stage.start()
    await stage.passed("marker")
    return f"peak memory {stage.peak_memory / 1e6:.0f} MB"


SCENARIOS = [one_flood, three_floods, endless_flood, ordered_with_restarts, weights, lone_backlog]
SCENARIOS += [million_flood, many_tenants]


async def measure(kind, url, scenario):
    async with open_rig(kind, url) as rig:
        with tempfile.TemporaryDirectory() as folder:
            stage = Stage(rig, await rig.source(partitions=PARTITIONS), Path(folder, "ledger"))
            try:
                return await scenario(stage)
            finally:
                while stage.processes:
                    await stage.stop()


def main():
    scenarios = {scenario.__name__: scenario for scenario in SCENARIOS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=scenarios, default=list(scenarios))
    parser.add_argument(
        "--brokers", nargs="+", choices=["kafka", "rabbitmq", "quorum"], default=["kafka", "rabbitmq"]
    )
    options = parser.parse_args()
    for kind in options.brokers:
        with running("kafka" if kind == "kafka" else "rabbitmq") as url:
            for name in options.scenarios:
                result = asyncio.run(measure(kind, url, scenarios[name]))
                print(f"{kind}, {name}: {result} (load average {os.getloadavg()[0]:.1f})", flush=True)


if __name__ == "__main__":
    main()
