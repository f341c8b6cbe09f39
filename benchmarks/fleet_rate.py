"""Four worker processes under rate="200/s": what they do together, how soon they obey, what idling costs.

python -m benchmarks.fleet_rate [--on kafka rabbitmq quorum] [--seconds 15]
"""

import asyncio
import time

import psutil

from benchmarks.fleet_stage import arguments, bodies, on_each, windows


async def measure(stage, seconds):
    rig = stage.rig
    # A source each, so that the figures show the leases, not how soon a dead worker's work moves.
    sources = [await rig.source() for _ in range(5)]
    operator = stage.operator(sources)

    async def start(source):
        return await stage.worker(sources=[source], rate="200/s")

    def report(what, since):
        lowest, highest = windows([call.started for call in stage.calls()], since, time.monotonic())
        stage.report(f"{what}: {lowest:.0f} to {highest:.0f} calls a second in every 5 s window")

    async def phase(what, since=None):
        since = since or time.monotonic()
        await asyncio.sleep(seconds)
        report(what, since)

    async with operator.connected():
        workers = [await start(source) for source in sources[:4]]
        while len((await operator.workers()).answers) < 4:  # noqa: ASYNC110
            await asyncio.sleep(1)
        await asyncio.sleep(5)
        before = [sum(psutil.Process(worker.pid).cpu_times()[:2]) for worker in workers]
        await asyncio.sleep(seconds)
        used = max(
            sum(psutil.Process(w.pid).cpu_times()[:2]) - b for w, b in zip(workers, before, strict=True)
        )
        stage.report(f"an idle worker uses {used / seconds:.1%} of a core")

        enough = 200 * (5 * seconds + 120)
        await rig.produce(sources[0], bodies(enough))
        await stage.working(workers[0])
        await phase("one of four has work", stage.calls()[0].started)
        began = time.monotonic()
        for source in sources[1:]:
            await rig.produce(source, bodies(enough // 2))
        await phase("the others get work too", began)

        began = time.monotonic()
        await stage.working(await start(sources[4]))
        await phase("a fifth joins", began)
        workers[0].kill()
        await phase("one is killed")

        delays = []
        for _ in range(5):
            began = time.monotonic()
            receipt = await operator.hold_level("critical")
            confirmed = time.monotonic() - began
            await asyncio.sleep(1)
            assert (len(receipt.obeyed), receipt.unconfirmed) == (4, [])
            delays.append((max(call.started for call in stage.calls()) - began, confirmed))
            await operator.hold_level("auto")
            await asyncio.sleep(2)
        stopped, confirmed = map(max, zip(*delays, strict=True))
        stage.report(
            f"slowest of 5 orders: all stopped in {stopped:.2f} s, and confirmed in {confirmed:.2f} s"
        )


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=int, default=15, help="of each phase")
    given = parser.parse_args()
    on_each(given.on, lambda stage: measure(stage, given.seconds))
