"""What the fleet and replay benchmarks share: real worker processes, and one dependency behind them all."""

import argparse
import asyncio
import bisect
import fcntl
import json
import mmap
import os
import random
import signal
import struct
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

CALL = struct.Struct("qddd?")
APP = "benchmarks.fleet_app"


class Call(NamedTuple):
    number: int
    sent: float
    started: float
    ended: float
    is_replay: bool


class Service:
    """Serves `slots` calls at once, each in `seconds` give or take a quarter, and queues the rest."""

    def __init__(self, free_at, seconds):
        self._free_at = free_at
        self._seconds = seconds
        self._random = random.Random(os.getpid() if isinstance(free_at, memoryview) else 1)

    def finish_time(self, now):
        times = list(self._free_at)
        slot = times.index(min(times))
        self._free_at[slot] = max(now, times[slot]) + self._seconds * self._random.uniform(0.75, 1.25)
        return self._free_at[slot]


class SharedService(Service):
    """Its slots are in a file, so that processes share them and no server takes up a core."""

    def __init__(self, folder, slots, seconds):
        self._file = os.open(folder / "service", os.O_RDWR | os.O_CREAT)
        os.ftruncate(self._file, 8 * slots)
        super().__init__(memoryview(mmap.mmap(self._file, 0)).cast("d"), seconds)

    def finish_time(self, now):
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            return super().finish_time(now)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)


class Stage:
    def __init__(self, rig, folder):
        self.rig = rig
        self.folder = folder
        self.processes = []

    def operator(self, sources):
        from tidegate import App

        app = App(self.rig.url, group=self.rig.group)
        app.dependency("db")

        @app.handler(sources)
        async def unused(body: bytes) -> None: ...

        return app

    async def command(self, verb, *arguments, stdout=None, **options):
        settings = {"TIDEGATE_BROKER": self.rig.url, "TIDEGATE_GROUP": self.rig.group}
        settings["BENCH"] = json.dumps({"folder": str(self.folder), **options})
        with open(self.folder / "log", "ab") as log:  # noqa: ASYNC230
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "tidegate", *verb.split(), APP, *arguments),
                env=os.environ | settings,
                stdout=stdout or log,
                stderr=log,
            )
        self.processes.append(process)
        return process

    async def worker(self, **options):
        return await self.command("run", **options)

    async def working(self, process):
        from tests.rigs import eventually

        await eventually(lambda: self.calls(process), "a worker's first call", timeout=120)

    def calls(self, process=None):
        found = []
        for path in self.folder.glob(f"{process.pid if process else '*'}.calls"):
            data = path.read_bytes()
            found += map(Call._make, CALL.iter_unpack(data[: len(data) - len(data) % CALL.size]))
        return found

    async def stop(self, *processes):
        for process in processes or self.processes:
            with suppress(ProcessLookupError):
                process.send_signal(signal.SIGTERM)
        await asyncio.gather(*(process.wait() for process in processes or self.processes))

    def report(self, text):
        print(f"{self.rig.kind}: {text} [load {os.getloadavg()[0]:.1f}]", flush=True)


@asynccontextmanager
async def staged(kind, url):
    from tests.rigs import open_rig

    with tempfile.TemporaryDirectory() as folder:
        async with open_rig(kind, url) as rig:
            stage = Stage(rig, Path(folder))
            try:
                yield stage
            finally:
                await stage.stop()
                if sys.exception() or os.environ.get("BENCH_LOG"):
                    print((stage.folder / "log").read_text(), file=sys.stderr)


def bodies(count, first=0):
    return (b"%d 0" % number for number in range(first, first + count))


def percentile(values, share):
    return sorted(values)[int(len(values) * share)]


def windows(times, since, until, width=5):
    """The lowest and the highest rate in any window between two times."""
    times = sorted(times)
    starts = [since + step / 100 for step in range(int((until - since - width) * 100) + 1)]
    rates = [(bisect.bisect(times, at + width) - bisect.bisect(times, at)) / width for at in starts]
    return min(rates), max(rates)


def arguments(description, kinds=("kafka", "rabbitmq")):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--on", nargs="+", default=kinds, choices={*kinds, "quorum"})
    return parser


def on_each(kinds, measure):
    """Finds or starts each broker as the tests do. Set `BENCH_LOG=1` to see the workers' logs."""
    from tests.brokers import running

    async def run(kind, url):
        async with staged(kind, url) as stage:
            await measure(stage)

    for kind in kinds:
        with running("kafka" if kind == "kafka" else "rabbitmq") as url:
            asyncio.run(run(kind, url))
