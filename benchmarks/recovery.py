"""What a crash, a rolling restart and an outage cost, on real brokers and under default settings.

python -m benchmarks.recovery crash|restart|outage [--on kafka quorum rabbitmq] [--unordered]
"""

import argparse
import asyncio
import time
from collections import Counter

from tests.brokers import running
from tests.faults.ledger import Kind
from tests.faults.scenario import REAL, broker_of, staged
from tests.faults.script import Script, keyed

# 20 calls of 10 ms at a time: at most 2,000 a second, so that the dependency sets the speed, not the CPU.
DEPENDENCY = {"max_concurrency": 20}
TAKES = 0.01


def backlog(count):
    return keyed(count, keys=1000, takes=TAKES)


async def crash(stage, ordered):
    """kill -9 after 10 s of work behind one stuck message."""
    await stage.open(ordered=ordered, partitions=1, options={}, dependency=DEPENDENCY)
    await stage.send([Script("stuck", act="hang"), *backlog(30_000)])
    worker = await stage.start()
    await stage.progress(1)
    await asyncio.sleep(10)
    stage.kill(worker)
    killed, before = time.monotonic(), dict(stage.account.update().first_finish)
    stage.switch("release")
    await stage.start()
    await stage.check()
    again = [
        before[e.serial] for e in stage.ledger.events(Kind.FINISHED) if e.time > killed and e.serial in before
    ]
    return (
        f"{len(again)} of {len(before)} finished messages were repeated; "
        f"the oldest had finished {killed - min(again, default=killed):.2f} s before the kill"
    )


async def restart(stage, ordered):
    """Three workers, each replaced twice with SIGTERM, under traffic."""
    await stage.open(ordered=ordered, partitions=6, options={}, dependency=DEPENDENCY)
    workers = [await stage.start() for _ in range(3)]
    async with stage.traffic(lambda: backlog(200)):
        for _ in range(6):
            await stage.progress(1000)
            workers.append(await stage.start())
            await stage.terminate(workers.pop(0))
        await stage.progress(1000)
    await stage.check()
    return f"{stage.account.repeats} of {len(stage.scripts)} messages were repeated in 6 restarts"


async def outage(stage, ordered):
    """Every call fails for 60 s, under a backlog. Full speed is the mean of the 5 s before."""
    await stage.open(ordered=ordered, options={}, dependency=DEPENDENCY)
    await stage.send(backlog(60_000))
    await stage.start()
    await stage.progress(1)
    await asyncio.sleep(10)
    stage.switch("outage")
    began = time.monotonic()
    await asyncio.sleep(60)
    stage.switch("outage", False)
    healed = time.monotonic()
    await stage.check()
    finishes = stage.account.first_finish.values()
    full = sum(began - 5 <= when < began for when in finishes) / 5
    calls = Counter(int(event.time - began) for event in stage.ledger.events(Kind.MET_OUTAGE))
    first = calls.pop(0, 0)
    seconds = Counter(int(when - healed) + 1 for when in finishes if when >= healed)
    back = min((second for second, count in seconds.items() if count >= 0.9 * full), default=None)
    return (
        f"{len(stage.parked)} parked; {first} calls in the first second, "
        f"then {calls.total() / 59:.1f} a second (at most {max(calls.values())}); 90% of {full:.0f}/s "
        + ("was never reached again" if back is None else f"was back in second {back} after healing")
    )


async def measure(measurement, kind, url, ordered):
    async with staged(kind, url) as stage:
        print(f"{measurement.__name__} on {kind}: {await measurement(stage, ordered)}", flush=True)


def main():
    measurements = {each.__name__: each for each in (crash, restart, outage)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--on", nargs="+", choices=REAL, default=REAL, help="rabbitmq is a classic queue")
    parser.add_argument("--unordered", action="store_true")
    arguments = parser.parse_args()
    for kind in arguments.on:
        with running(broker_of(kind)) as url:
            asyncio.run(measure(measurements[arguments.measurement], kind, url, not arguments.unordered))


if __name__ == "__main__":
    main()
