"""The adaptive limit against dependencies that `tidegate simulate` does not model, on a virtual clock.

python -m benchmarks.capacity_shapes [SHAPE ...] [--seed N] [--seconds N]
"""

import argparse
import asyncio
import logging
import random
from contextlib import suppress
from statistics import fmean, median

import looptime

from benchmarks.shapes import SHAPES
from tidegate import App
from tidegate_memory import Memory

SETTLING = 10
BACKLOG = 3000


async def timed(call, latencies):
    clock = asyncio.get_running_loop().time
    began = clock()
    await call()
    latencies.append(clock() - began)


async def unloaded(shape):
    """The latencies of one caller, who stays under every capacity and gives up on a call that hangs."""
    call, latencies = shape(), []
    for _ in range(3000):
        with suppress(Exception):
            await asyncio.wait_for(timed(call, latencies), 60)
        await asyncio.sleep(random.uniform(0, 0.1))
    return latencies


async def loaded(shape, seconds):
    """The latency of each call that succeeded once the limit had had time to settle, and the limits."""
    app, broker = App(group="shapes"), Memory("memory://?partitions=1")
    api, call = app.dependency("api"), shape()
    latencies, limits = [], []

    @app.handler("jobs", uses=api)
    async def handle(body: bytes):
        await timed(call, latencies)

    async with app.running(broker=broker):
        for second in range(seconds):
            if second == SETTLING:
                latencies.clear()
            for _ in range(BACKLOG - broker.unsettled("jobs", "shapes")):
                broker.append("jobs", b"")
            await asyncio.sleep(1)
            limits.append(app.governor().bulkheads["api"].limit)
        return latencies[:], limits


def on_virtual_clock(work, seed):
    random.seed(seed)
    return asyncio.run(work, loop_factory=lambda: looptime.new_event_loop(noop_cycles=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", choices=SHAPES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=int, default=300)
    options = parser.parse_args()
    logging.disable()
    print("| Shape | What it does | Goodput | Median latency | Mean latency | Limit |\n" + "|---" * 6 + "|")
    for name in options.shapes or SHAPES:
        shape, capacity = SHAPES[name]
        alone = on_virtual_clock(unloaded(shape), options.seed)
        latencies, limits = on_virtual_clock(loaded(shape, options.seconds), options.seed)
        goodput = len(latencies) / (options.seconds - SETTLING) / capacity
        slower = " | ".join(f"{average(latencies) / average(alone):.2f}x" for average in (median, fmean))
        print(f"| `{name}` | {shape.__doc__} | {goodput:.0%} | {slower} | {median(limits):.0f} |", flush=True)


if __name__ == "__main__":
    main()
