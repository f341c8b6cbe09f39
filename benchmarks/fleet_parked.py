"""The time and memory that `tidegate parked` takes over many parked messages of 1 KB.

python -m benchmarks.fleet_parked [--on kafka rabbitmq quorum] [--messages 100000]
"""

import asyncio
import json
import time
from contextlib import suppress
from subprocess import PIPE

import psutil

from benchmarks.fleet_stage import arguments, bodies, on_each
from tests.rigs import Record


async def timed(stage, verb, source, *filters):
    began, peak, cpu = time.monotonic(), 0, 0.0
    process = await stage.command(
        f"parked {verb}", source, *filters, "--json", stdout=PIPE, sources=[source], tenant="header:tenant"
    )
    output = asyncio.create_task(process.communicate())
    while not output.done():
        with suppress(psutil.Error):
            watched = psutil.Process(process.pid)
            peak, cpu = max(peak, watched.memory_info().rss), sum(watched.cpu_times()[:2])
        await asyncio.wait([output], timeout=0.05)
    assert process.returncode == 0
    found = json.loads(output.result()[0])
    stage.report(
        f"parked {verb} {' '.join(filters)}: {f'{len(found):,} rows' if verb == 'list' else found} "
        f"in {time.monotonic() - began:.1f} s ({cpu:.1f} s of CPU), peak RSS {peak / 1e6:.0f} MB"
    )


async def measure(stage, messages):
    source = await stage.rig.source()
    operator = stage.operator([source])
    await timed(stage, "list", source)
    await stage.rig.produce(
        source,
        (
            Record(body.ljust(1000), headers=[("tenant", b"t%d" % (number % 100))])
            for number, body in enumerate(bodies(messages))
        ),
    )
    await stage.worker(sources=[source], park=True)
    parked = 0
    async with operator.connected():
        while parked < messages:
            await asyncio.sleep(2)
            answers = (await operator.workers()).answers
            parked = sum(sum(each.parked.values()) for answer in answers for each in answer.status.sources)
    await stage.stop()
    await timed(stage, "list", source, "--tenant", "t7", "--error", "item 7")
    await timed(stage, "list", source, "--by", "error")
    await timed(stage, "list", source)
    await timed(stage, "purge", source, "--error", "item 7", "--yes")


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--messages", type=int, default=100_000)
    given = parser.parse_args()
    on_each(given.on, lambda stage: measure(stage, given.messages))
