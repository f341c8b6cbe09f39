"""One source, its workers, and everything known about them."""

import asyncio
import contextlib
import json
import shutil
import signal
import tempfile
import time
from dataclasses import asdict, dataclass, field
from itertools import filterfalse
from pathlib import Path

from tests.rigs import Record, eventually
from tidegate.settings import Settings

from . import checker
from .account import Account
from .ledger import Kind, Ledger
from .script import SECRET, Script
from .status import TICK
from .worker import Worker

# Without progress for this long, a source is wedged. A passing test never waits it out.
PATIENCE = 60
# The shortest session that a Kafka broker allows by default.
SESSION = 6


@dataclass
class Plan:
    ordered: bool = True
    tenants: bool = False
    threaded_every: int = 0
    """Every so many workers, beginning with the first, one has a plain `def` for its handler."""
    attempts: int = 3
    retry_wait: float = 1.0
    partitions: int = 4
    dependency: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    options: dict | None = None
    """The adapter's. The default shortens a Kafka session, for which a killed worker keeps its partitions."""
    evicting: bool = False
    """Whether RabbitMQ too gives up on a silent worker within `SESSION`."""
    proxied: bool = False
    """Whether each worker connects through a proxy of its own."""
    module: str = "tests.faults.app"


class Stage:
    """A failure keeps the folder, with the ledger and the workers' logs."""

    def __init__(self, rig, server=None):
        self.rig, self.server = rig, server
        self.folder = Path(tempfile.mkdtemp(prefix="tidegate-faults-"))
        self.ledger = Ledger(self.folder)
        self.scripts, self.sent_at, self.workers, self.stalls = [], [], [], []
        self.account = Account(self.ledger, self.scripts)
        self.parked, self.disturbed = {}, set()
        self.left_waiting = set()
        """Serials that the scenario leaves on the broker on purpose."""
        self.backlog = self.unsettled = 0
        self.checked = False
        self._reader = None
        self._unfinished = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, kind, error, traceback):
        for worker in self.workers:
            worker.kill()
        self.ledger.close()
        if error is None:
            shutil.rmtree(self.folder)
            return
        (self.folder / "failure").write_text(f"{self.rig.kind}: {error!r}")
        error.add_note(f"The ledger and the logs are in {self.folder}")
        for worker in self.workers[-3:]:
            error.add_note("\n".join([f"{worker.pid}: {worker.status}", *worker.output().splitlines()[-8:]]))

    async def open(self, source=None, **plan):
        self.plan = Plan(**plan)
        self.source = source or await self.rig.source(self.plan.partitions)
        self.settings = Settings(**self.plan.settings)
        settings = {"group": self.rig.group, **self.plan.settings}
        written = {**asdict(self.plan), "source": self.source, "settings": settings}
        (self.folder / "plan.json").write_text(json.dumps(written))

    async def send(self, scripts):
        """Returns their serials."""
        serials = range(len(self.scripts), len(self.scripts) + len(scripts))
        self.scripts += scripts
        self._unfinished += serials
        await self.rig.produce(self.source, map(_record, serials, scripts, strict=True))
        self.sent_at += [time.monotonic()] * len(scripts)
        return serials

    def switch(self, name, on=True):
        (self.folder / name).touch() if on else (self.folder / name).unlink(missing_ok=True)

    @contextlib.asynccontextmanager
    async def traffic(self, scripts, every=0.1):
        """Keep sending `scripts()` during the block."""
        over = asyncio.Event()

        async def keep_sending():
            while not over.is_set():
                await self.send(scripts())
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(over.wait(), every)

        sending = asyncio.create_task(keep_sending())
        try:
            yield
        finally:
            over.set()
            await sending

    async def pause(self):
        """Raise the level to where the handler pauses, until the switch `pause` is turned off."""
        self.switch("pause")
        await self.until(lambda: all(worker.status.paused for worker in self.live), "the pause")

    # Workers

    @property
    def live(self):
        return [worker for worker in self.workers if not worker.ending and worker.exit_code is None]

    async def start(self, *, wait=True, url=None, module=None):
        proxy = await self.rig.proxy() if self.plan.proxied else None
        heartbeat = {"heartbeat": SESSION // 3} if self.plan.evicting else {}
        short = {"session_timeout": SESSION} if self.rig.partitioned else heartbeat
        options = short if self.plan.options is None else self.plan.options
        query = "&".join(f"{name}={value}" for name, value in options.items())
        url = f"{url or (proxy or self.rig).url}?{query}"
        log = self.folder / f"worker-{len(self.workers)}.log"
        threaded = bool(self.plan.threaded_every) and len(self.workers) % self.plan.threaded_every == 0
        self.workers.append(worker := Worker(log, module or self.plan.module, url, proxy, threaded=threaded))
        if wait:
            await self.until(lambda: "Running" in worker.output() or worker.exit_code, "a worker to start")
        return worker

    def kill(self, worker):
        self.ledger.write(Kind.DISTURBED, worker.pid)
        worker.ending = True
        worker.kill()

    async def terminate(self, worker):
        """Returns the seconds that it took."""
        worker.ending, began = True, time.monotonic()
        worker.signal(signal.SIGTERM)
        await self.until(lambda: worker.exit_code is not None, f"worker {worker.pid} to exit")
        if worker.exit_code:
            self.stalls.append(f"worker {worker.pid} answered SIGTERM with the exit code {worker.exit_code}")
        return time.monotonic() - began

    @contextlib.contextmanager
    def disturbing(self, *workers):
        """What these run during the block may overlap a new owner's calls."""
        self.disturbed.update(workers)
        for worker in workers:
            self.ledger.write(Kind.DISTURBED, worker.pid)
        yield
        for worker in workers:
            self.ledger.write(Kind.CALM, worker.pid)

    # Waiting

    async def until(self, condition, what, timeout=PATIENCE):
        return await eventually(lambda: self.account.update() and condition(), what, timeout)

    async def running_for(self, worker, seconds):
        """Wait until the worker's loop has been turning for this long, however loaded the machine is."""
        target = worker.status.ticks + seconds / TICK
        await self.until(lambda: worker.status.ticks > target, "time to pass", PATIENCE + 2 * seconds)

    async def started(self, *serials):
        await self.until(lambda: all(map(self.account.first_start.get, serials)), "messages to start")

    async def finished(self, serials):
        left = list(serials)
        while left := [serial for serial in left if serial not in self.account.first_finish]:
            await self.progress(1)
            await asyncio.sleep(0.05)

    async def progress(self, count):
        """Wait for this many more first finishes."""
        target = len(self.account.first_finish) + count
        await self.until(lambda: len(self.account.first_finish) >= target, f"{count} more messages to finish")

    async def read_parking(self):
        self._reader = self._reader or await self.rig.connect()
        async with self._reader.parking(self.source) as parking:
            self.parked = {Script.decode(each.message.body)[0]: each.message async for each in parking}
        return self.parked

    def outstanding(self):
        # Pruned as it goes: a scan of a million would hold up the proxies, which share this loop.
        self._unfinished = list(filterfalse(self.account.update().first_finish.get, self._unfinished))
        return [one for one in self._unfinished if one not in self.parked and one not in self.left_waiting]

    async def drain(self, patience=PATIENCE):
        """Wait until everything is handled or parked. Returns whether it came to that."""
        left, changed = None, time.monotonic()
        while outstanding := len(self.outstanding()):
            if outstanding != left:
                left, changed = outstanding, time.monotonic()
            elif time.monotonic() - changed > patience:
                return False
            else:
                await self.read_parking()
            await asyncio.sleep(0.3 + outstanding / 200_000)
        return True

    async def check(self, patience=PATIENCE):
        """Let the workers finish, stop them, and check every guarantee."""
        self.checked = True
        if not await self.drain(patience):
            self.stalls.append(f"nothing finished for {patience} s: {[one.status for one in self.live]}")
        self.switch("scrape")
        try:
            await self.until(self._at_rest, "rest", patience)
        except AssertionError:
            self.stalls.append(f"the workers did not come to rest: {[one.status for one in self.live]}")
        await asyncio.gather(*map(self.terminate, self.live))
        self.unsettled = await self.rig.unsettled(self.source)
        await self.read_parking()
        self.account.update()
        checker.check(self)

    def _at_rest(self):
        statuses = [worker.status for worker in self.live]
        self.backlog = sum((status.backlog or 0) + status.held for status in statuses)
        waiting = len(self.left_waiting)
        return (
            any(status.assigned for status in statuses)
            and (self.backlog >= waiting if waiting else not self.backlog)
            and not any(
                each.backlog is None or each.in_flight or each.paused or each.troubles for each in statuses
            )
        )


def _record(serial, script):
    key = None if script.key is None else f"{SECRET}-{script.key}".encode()
    headers = [("tenant", script.tenant.encode())] if script.tenant else []
    return Record(script.encode(serial), key, headers, script.timestamp)
