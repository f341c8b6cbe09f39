"""One source, its worker processes, and the ledger of what they finished."""

import asyncio
import contextlib
import os
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.rigs import Record, eventually

ACCOUNTS = 200
PARTITIONS = 4
MARKERS = 12
"""Their keys reach every partition."""
SECONDS = 0.02


class Finish(NamedTuple):
    tenant: str
    number: int
    sent: float
    in_handler: float
    in_slot: float
    at: float


def record(tenant, number, seconds=SECONDS, size=1000, keyed=False):
    body = (b"%d %f %f " % (number, time.time(), seconds)).ljust(size, b"x")
    account = b"%d" % (number % ACCOUNTS)
    return Record(body, account if keyed else None, [("tenant", tenant.encode()), ("account", account)])


class Stage:
    def __init__(self, rig, source, ledger: Path):
        self.rig, self.source, self.ledger = rig, source, ledger
        self.processes = []
        self.peak_memory = 0
        self._finishes, self._read = [], 0
        ledger.touch()

    async def start(self, *, ordered=False, **variables):
        env = os.environ | variables
        env |= {"TIDEGATE_BROKER": self.rig.url, "TIDEGATE_GROUP": self.rig.group, "SOURCE": self.source}
        env |= {"LEDGER": str(self.ledger), "ORDERED": "yes" if ordered else ""}
        command = ["-m", "tidegate", "run", "benchmarks.fairness.worker", "--log-level", "warning"]
        self.processes.append(await asyncio.create_subprocess_exec(sys.executable, *command, env=env))

    async def stop(self, *, kill=False):
        """The oldest worker."""
        if (process := self.processes.pop(0)).returncode is None:
            (process.kill if kill else process.terminate)()
            await process.wait()

    def finishes(self):
        for process in self.processes:
            with contextlib.suppress(psutil.Error):
                self.peak_memory = max(self.peak_memory, psutil.Process(process.pid).memory_info().rss)
        with self.ledger.open() as file:
            file.seek(self._read)
            for line in file.read().splitlines(keepends=True):
                if line.endswith("\n"):
                    self._read += len(line)
                    tenant, number, *times = line.split()
                    self._finishes.append(Finish(tenant, int(number), *map(float, times)))
        return self._finishes

    async def passed(self, name):
        """Wait for the markers behind everything sent so far. Returns seconds since the first finish."""

        def markers():
            return {one.number: one.at for one in self.finishes() if one.tenant == name}

        await eventually(lambda: len(markers()) == MARKERS, timeout=300)
        return max(markers().values()) - self.finishes()[0].at

    async def quiet(self, seconds, first=0):
        """Send 40 messages a second from 20 tenants. Returns their p99, and the dependency's use."""
        broker, began, count = await self.rig.connect(), time.time(), int(seconds * 40)
        for number in range(first, first + count):
            await asyncio.sleep(began + (number - first) / 40 - time.time())
            one = record(f"quiet{number % 20}", number)
            await broker.publish(self.source, one.body, None, one.headers)
        ended = time.time()

        def waits():
            return sorted(f.at - f.sent for f in self.finishes() if f.sent >= began and "quiet" in f.tenant)

        await eventually(lambda: len(waits()) >= count, timeout=120)
        return waits()[int(count * 0.99) - 1], self.use(began, ended)

    def use(self, began, ended):
        return sum(one.in_slot for one in self.finishes() if began <= one.at < ended) / 10 / (ended - began)

    def repeats(self):
        return sum(count - 1 for count in Counter(one[:2] for one in self.finishes()).values())

    def out_of_order(self):
        """First finishes that skipped, or went back past, an earlier message of their account."""
        seen, latest, wrong = set(), {}, 0
        for tenant, number, *_ in self.finishes():
            if tenant.startswith("flood") and (tenant, number) not in seen:
                seen.add((tenant, number))
                account = tenant, number % ACCOUNTS
                wrong += number != latest.get(account, number % ACCOUNTS - ACCOUNTS) + ACCOUNTS
                latest[account] = number
        return wrong
