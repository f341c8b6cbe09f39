"""`tidegate replay`, with no --rate, beside a live worker on the same dependency.

python -m benchmarks.replay [--on simulated kafka rabbitmq quorum] [--messages N] [--slots 48] [--live 400]

The dependency serves --slots calls at once, in 20 ms each.
Live latency runs from publishing to the handler's end.
"""

import asyncio
import json
import random
import time
from subprocess import PIPE

import looptime

from benchmarks.fleet_stage import Call, Service, arguments, bodies, on_each, percentile
from tests.rigs import eventually
from tidegate import App, Context
from tidegate_memory import Memory

SECONDS = 0.02
ALONE = 20


async def publish(app, source, rate, stop):
    """At random moments, whatever becomes of the earlier messages. Returns how many it sent."""
    due, chance, sent = time.monotonic(), random.Random(1), 0
    async with app.connected(), asyncio.TaskGroup() as sends:
        while not stop.is_set():
            due += chance.expovariate(rate)
            await asyncio.sleep(due - time.monotonic())
            sent += 1
            sends.create_task(app.publish(source, b"%d %f" % (-sent, time.monotonic())))
    return sent


def figures(lived, replayed, alone_from, alone_until, slots):
    began, ended = replayed[0].started, replayed[-1].ended

    def p99(start):
        spans = (alone_from, alone_until), (began, ended)
        times = ([c.ended - getattr(c, start) for c in lived if a <= c.sent < b] for a, b in spans)
        return [percentile(each, 0.99) * 1000 for each in times]

    (alone, beside), inside = p99("sent"), p99("started")
    spare = slots / SECONDS - sum(began <= call.sent < ended for call in lived) / (ended - began)
    rate = len(replayed) / (ended - began)
    return (
        f"live p99 {alone:.0f} ms alone and {beside:.0f} ms beside the replay ({beside / alone:.2f}x), "
        f"of the call itself {inside[0]:.0f} and {inside[1]:.0f} ms; "
        f"{len(replayed):,} replayed at {rate:,.0f}/s, {rate / spare:.0%} of the spare {spare:,.0f}/s"
    )


async def simulated(messages, slots, live_rate):
    """The same on the memory broker and a virtual clock, where no process waits for a core."""
    now, memory, service = asyncio.get_running_loop().time, Memory(), Service([0.0] * slots, SECONDS)
    lived, replayed = [], []

    def build():
        app = App(memory.twin(), group="bench")

        @app.handler("work", uses=app.dependency("db"))
        async def handle(body: bytes, ctx: Context) -> None:
            started = now()
            await asyncio.sleep(service.finish_time(started) - started)
            (replayed if ctx.is_replay else lived).append(Call(0, float(body), started, now(), ctx.is_replay))

        return app

    async def arrive(chance):
        while True:
            await asyncio.sleep(chance.expovariate(live_rate))
            memory.append("work", b"%f" % now())

    for _ in range(messages):
        memory.append("past", b"0")
    async with build().running():
        arriving = asyncio.create_task(arrive(random.Random(1)))
        await asyncio.sleep(5 + ALONE)
        await build().replay("work", queue="past")
        arriving.cancel()
    print(f"simulated: {figures(lived, replayed, 5, 5 + ALONE, slots)}", flush=True)


async def measure(stage, messages, slots, live_rate):
    rig = stage.rig
    source = await rig.source(4)
    options = {"sources": [source], "slots": slots, "seconds": SECONDS}
    operator = stage.operator([source])
    if rig.partitioned:
        # The live group passes the past messages without the dependency, as if it had handled them long ago.
        await rig.produce(source, bodies(messages))
        span = ["--until", str(time.time() + 0.001)]
        past = await stage.worker(sources=[source])

        async def passed():
            await asyncio.sleep(1)
            return not await rig.unsettled(source)

        await eventually(passed, "the live group to pass the past", timeout=600)
        await stage.stop(past)
    else:
        span = ["--queue", await rig.source()]
        await rig.produce(span[1], bodies(messages))

    live = await stage.worker(**options)
    await rig.produce(source, [b"-1 0"])
    await stage.working(live)
    stop = asyncio.Event()
    publishing = asyncio.create_task(publish(operator, source, live_rate, stop))
    await asyncio.sleep(5)
    alone_from = time.monotonic()
    await asyncio.sleep(ALONE)
    alone_until = time.monotonic()
    replay = await stage.command("replay", source, *span, "--yes", "--json", stdout=PIPE, **options)
    summary = json.loads((await replay.communicate())[0])
    stop.set()
    sent = await publishing
    await eventually(lambda: len(stage.calls(live)) > sent, "the last live messages")

    replayed, lived = stage.calls(replay), stage.calls(live)
    stage.report(figures(lived, replayed, alone_from, alone_until, slots))
    exact = sorted(call.number for call in replayed) == list(range(messages))
    untouched = len(lived) == sent + 1 and all(call.number < 0 for call in lived)
    stage.report(
        f"exactly its range: {exact}; ended by itself: {summary['complete'] and replay.returncode == 0}; "
        f"the live group got each of its own once, and no other: {untouched}"
    )


if __name__ == "__main__":
    parser = arguments(__doc__, ("simulated", "kafka", "rabbitmq"))
    parser.add_argument("--messages", type=int, default=200_000)
    parser.add_argument("--slots", type=int, default=48)
    parser.add_argument("--live", type=float, default=400, help="live messages a second")
    given = parser.parse_args()
    sizes = given.messages, given.slots, given.live
    if "simulated" in given.on:
        with asyncio.Runner(loop_factory=lambda: looptime.new_event_loop(noop_cycles=0)) as runner:
            runner.run(simulated(*sizes))
    on_each([kind for kind in given.on if kind != "simulated"], lambda stage: measure(stage, *sizes))
