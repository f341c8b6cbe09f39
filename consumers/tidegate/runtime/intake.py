"""The framework's end of one source: it takes deliveries in, and says how many more to send."""

import asyncio
from collections import deque
from collections.abc import Sequence

from tidegate.broker import Assignment, Subscription
from tidegate.clock import Clock
from tidegate.errors import describe
from tidegate.message import Message
from tidegate.reasons import Reason
from tidegate.runtime.labels import Labels
from tidegate.runtime.pacing import Pacing
from tidegate.runtime.screening import Screen
from tidegate.runtime.settlement import Fault, Settlement
from tidegate.runtime.tally import Tally
from tidegate.runtime.window import Window
from tidegate.runtime.workers import CLEAN_UP, Workers
from tidegate.scheduling.holding import Holding
from tidegate.scheduling.job import Job
from tidegate.scheduling.lanes import KEY, TENANT, Lanes
from tidegate.scheduling.route import Route

_DRAIN_POLL = 0.005
_DECODE_ATTEMPTS = 5
_STAGES = {KEY: 0, TENANT: 1, b"": 2}


class Intake:
    def __init__(self, name: str, routes: Sequence[Route], workers: Workers, clock: Clock, *, keyed: bool):
        self.name = name
        self.routes = routes
        self.clock = clock
        self.labels = Labels(routes, keyed=keyed)
        self.tally = Tally(name)
        self.settlement = Settlement(self.tally, clock)
        self.screens = [Screen(route, self.labels, self.settlement, clock) for route in routes]
        self.window = Window(1)
        self.byte_cap = 1
        self.pacing = Pacing(self)
        self.subscription: Subscription | None = None
        self.holding: Holding | None = None
        self.lanes: Lanes | None = None
        self.offered = 0
        """Messages delivered, not counting those recalled from lanes."""
        self.undecoded: deque[tuple[Message, bytes | None]] = deque()
        """Waiting for an asynchronous decoder that a selector depends on."""
        self._undecoded_bytes = 0
        self._decoder: asyncio.Task[None] | None = None
        self._workers = workers
        self._closing = False

    @property
    def from_source(self) -> int:
        """Held messages that count against the window."""
        if self.holding is None or self.lanes is None:
            return 0
        return len(self.holding.held) - self.lanes.held + len(self.undecoded)

    def assigned(self, assignment: Assignment) -> None:
        holding = self.holding = Holding(assignment, self.clock, self.settlement.resume, self.refill)
        self.lanes = Lanes(holding, tenants=self.routes[0].handler.tenant is not None)
        holding.ending = self._closing
        for route in self.routes:
            route.holding = holding

    def deliver(self, messages: list[Message], lane: bytes | None = None) -> None:
        holding = self.holding
        if holding is None or holding.ending:
            return
        if lane is None:
            self.offered += len(messages)
        if not self.labels.parses_later:
            self._admit(self.labels.jobs(messages, holding, self.clock.now()), lane)
            return
        self.undecoded.extend((message, lane) for message in messages)
        if lane is not None:
            # A key's earliest messages are in its own lane, then its tenant's, which may have closed.
            self.undecoded = deque(sorted(self.undecoded, key=lambda one: _STAGES[(one[1] or b"")[:1]]))
        self._undecoded_bytes += sum(message.size for message in messages)
        if self._decoder is None:
            self._decoder = asyncio.get_running_loop().create_task(
                self._decode_in_order(holding), eager_start=False
            )

    async def revoke(self, within: float) -> None:
        holding = self.holding
        if holding is None:
            return
        holding.end()
        if self._decoder is not None:
            self._decoder.cancel()
        self._decoder, self._undecoded_bytes = None, 0
        self.undecoded.clear()
        self.forget_released()
        await self._drained(holding, within)
        if holding.held and self._workers.cancel(holding):
            await self._drained(holding, CLEAN_UP if within else 0)
        for task in holding.tasks:
            task.cancel()
        if self.holding is holding:
            self.holding = self.lanes = None

    def room(self) -> int:
        holding = self.holding
        if holding is None or holding.ending:
            return 0
        room = self.window.size - self.from_source
        if room >= self.window.step:
            return room
        holding.countdown = self.window.step - room
        return 0

    def room_bytes(self) -> int:
        holding = self.holding
        if holding is None or holding.ending:
            return 0
        room = self.byte_cap - holding.bytes - self._undecoded_bytes
        if room > 0:
            return room
        holding.countdown = max(holding.countdown, 1 + self.from_source // 8)
        return 0

    def trouble(self, reason: Reason, detail: str | None) -> None:
        self.tally.trouble(reason, detail)

    def vanished(self, count: int) -> None:
        self.tally.add("dropped", Reason.RETENTION, count=count)

    def refill(self) -> None:
        if self.subscription is not None and self.holding is not None:
            self.holding.countdown = 0
            self.subscription.refill()

    def mark_suspects(self, now: float) -> None:
        if self.holding is not None and not self.holding.ending:
            self._workers.suspects.mark_ahead(self.holding, self.window, now)

    def forget_released(self) -> None:
        """Drop the references to jobs that were set aside or given back."""
        self.settlement.forget_released()
        for screen in self.screens:
            screen.forget_released()

    async def close(self, grace: float) -> None:
        self._closing = True
        if self.subscription is not None:
            await self.revoke(grace)
            subscription, self.subscription = self.subscription, None
            await subscription.close()
        self.tally.report()

    def _admit(self, jobs: list[Job], lane: bytes | None) -> None:
        assert self.holding is not None and self.lanes is not None
        if lane is not None or self.holding.assignment.lanes:
            jobs = self.lanes.divert(jobs, lane)
        if self.pacing.wants_sample:
            self.pacing.wants_sample = False
            for screen in self.screens:
                screen.sample(jobs)
        self.holding.admit(jobs)
        self._workers.wake()

    async def _drained(self, holding: Holding, within: float) -> None:
        deadline = self.clock.now() + within
        while holding.held and self.clock.now() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL)

    async def _decode_in_order(self, holding: Holding) -> None:
        while self.undecoded:
            message, lane = self.undecoded[0]
            job = await self._decode(message, holding)
            self.trouble(Reason.OUTAGE, None)
            if self.undecoded[0][0] is not message:
                continue
            self.undecoded.popleft()
            self._undecoded_bytes -= job.size
            self._admit([job], lane)
        self._decoder = None

    async def _decode(self, message: Message, holding: Holding) -> Job:
        """Nothing can pass a message whose key is unknown, so a decoder that is down holds up the source."""
        attempt = 0
        while True:
            attempt += 1
            try:
                body = await self._try_decoding(message)
                return self.labels.job(message, body, holding, self.clock.now())
            except Exception as error:
                if isinstance(error, ValueError) or await self._decodes_others(attempt - _DECODE_ATTEMPTS):
                    return self.labels.job(message, Fault(Reason.INVALID, error), holding, self.clock.now())
                self.trouble(Reason.OUTAGE, f"its decoder raised {describe(error)}")
            await asyncio.sleep(2 ** min(attempt - 1, 3))

    async def _decodes_others(self, probe: int) -> bool:
        """Whether a later message decodes, looking further on each time."""
        if probe < 0 or len(self.undecoded) < 2:
            return False
        try:
            await self._try_decoding(self.undecoded[min(2 ** (probe % 16), len(self.undecoded) - 1)][0])
        except Exception:
            return False
        return True

    async def _try_decoding(self, message: Message) -> object:
        try:
            async with asyncio.timeout(self.routes[0].settings.timeout):
                return await self.routes[0].handler.decode(message)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            # What it awaited was cancelled, such as a request to the registry that others share.
            raise RuntimeError("the decoder was cancelled") from error
