"""Backlogged replicas on one dependency: eight on a virtual clock, and four processes on each real broker.

python -m benchmarks.fleet_replicas [--on simulated kafka rabbitmq quorum] [--minutes 30] [--seconds 60]
"""

import asyncio
import time
from contextlib import AsyncExitStack
from statistics import fmean

import looptime

from benchmarks.fleet_stage import Call, Service, arguments, bodies, on_each, percentile
from tidegate import App
from tidegate_memory import Memory

SLOTS = 32
WARM_UP = 10


def figures(calls, seconds, since, until, width):
    """Over the whole time, and in its worst window."""

    def within(start, end):
        return [call.ended - call.started for call in calls if start <= call.ended < end]

    whole = within(since, until)
    parts = [within(at, at + width) for at in (since + width * n for n in range(int(until - since) // width))]
    capacity = SLOTS / seconds
    return (
        f"goodput {len(whole) / (until - since) / capacity:.1%} of capacity, "
        f"latency {fmean(whole) / seconds:.2f}x unloaded (p99 {percentile(whole, 0.99) / seconds:.2f}x); "
        f"worst {width} s: {min(map(len, parts)) / width / capacity:.1%}, "
        f"{max(map(fmean, parts)) / seconds:.2f}x"
    )


async def simulated(minutes, seconds=0.2):
    now, memory, calls = asyncio.get_running_loop().time, Memory("memory://?partitions=8"), []
    service = Service([0.0] * SLOTS, seconds)
    until = now() + WARM_UP + 60 * minutes
    for _ in range(int(SLOTS / seconds * (WARM_UP + 60 * minutes) * 1.5)):
        memory.append("work", b"")
    async with AsyncExitStack() as stack:
        for _ in range(8):
            app = App(memory.twin(), group="bench")

            @app.handler("work", uses=app.dependency("db"))
            async def handle(body: bytes) -> None:
                started = now()
                await asyncio.sleep(service.finish_time(started) - started)
                calls.append(Call(0, 0, started, now(), False))

            await stack.enter_async_context(app.running())
        await asyncio.sleep(until - now())
    print(
        f"simulated, 8 replicas, {minutes} minutes: {figures(calls, seconds, WARM_UP, until, 60)}", flush=True
    )


async def real(stage, duration, seconds=0.05):
    source = await stage.rig.source(4)
    await stage.rig.produce(source, bodies(int(SLOTS / seconds * (duration + 90))))
    workers = [await stage.worker(sources=[source], slots=SLOTS, seconds=seconds) for _ in range(4)]
    for worker in workers:
        await stage.working(worker)
    await asyncio.sleep(WARM_UP + duration)
    until = time.monotonic()
    stage.report(f"4 replicas, {duration} s: {figures(stage.calls(), seconds, until - duration, until, 10)}")


if __name__ == "__main__":
    parser = arguments(__doc__, ("simulated", "kafka", "rabbitmq"))
    parser.add_argument("--minutes", type=int, default=30, help="of simulated time")
    parser.add_argument("--seconds", type=int, default=60, help="on each real broker")
    given = parser.parse_args()
    if "simulated" in given.on:
        with asyncio.Runner(loop_factory=lambda: looptime.new_event_loop(noop_cycles=0)) as runner:
            runner.run(simulated(given.minutes))
    on_each([kind for kind in given.on if kind != "simulated"], lambda stage: real(stage, given.seconds))
