"""The whole engine as a state machine: whatever happens, order holds and nothing is lost or left behind."""

import asyncio

import looptime
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from pydantic import BaseModel
from tenacity import wait_fixed

from tidegate import App, Defer, Level, Overloaded, Park, Retry
from tidegate.testing import Harness

from .tools import until

ACTS = ["return", "return", "sleep", "hang", "fail", "wait long", "push back", "park", "call twice"]
LIMIT = 4


class Item(BaseModel):
    number: int
    key: int | None


class Engine(RuleBasedStateMachine):
    @initialize(
        batch_size=st.sampled_from([None, 5]),
        buffer=st.sampled_from([20, 60]),
        capped=st.booleans(),
        late_keys=st.booleans(),
    )
    def start(self, batch_size, buffer, capped, late_keys):
        self.runner = asyncio.Runner(loop_factory=lambda: looptime.new_event_loop(noop_cycles=0))
        self.faults, self.sent, self.tried, self.finished, self.running = [], {}, set(), {}, set()
        self.runner.get_loop().set_exception_handler(lambda loop, context: self.faults.append(context))
        tenants = {"*": {"max_concurrency": 2}} if capped else {}
        app = App("memory://", group="g", grace=0.5, buffer_messages=buffer, tenants=tenants)
        self.db = app.dependency("db", max_concurrency=LIMIT, adaptive=False)
        options = {
            "uses": self.db,
            "tenant": "header:tenant",
            "timeout": 2,
            "retry": Retry(wait=wait_fixed(0.5)),
        }

        async def decode(body):
            await asyncio.sleep(0.002)
            return Item.model_validate_json(body)

        async def one(item: Item):
            await self.handle([item.number])

        async def many(items: list[Item]):
            await self.handle([item.number for item in items])

        if late_keys:
            options |= {"decoder": decode, "order_by": "body:key"}
        app.handler("in", batch_size=batch_size, **options)(many if batch_size else one)
        self.harness = self.runner.run(Harness(app).__aenter__())

    async def handle(self, numbers):
        keys = {self.sent[number][0] for number in numbers} - {None}
        if keys & self.running:
            self.faults.append(f"{keys & self.running} overlap")
        self.running |= keys
        try:
            for number in numbers:
                await self.act(number)
        finally:
            self.running -= keys
        for number in numbers:
            self.finished.setdefault(number)

    async def act(self, number):
        act, first = self.sent[number][1], number not in self.tried
        self.tried.add(number)
        await asyncio.sleep(0.3 if act == "sleep" else 100 if act == "hang" and first else 0.01)
        if act == "park":
            raise Park
        if first and act in ("fail", "wait long", "push back"):
            raise {"fail": OSError(), "wait long": Defer(8), "push back": Overloaded(0.5)}[act]
        for _ in range(2 if act == "call twice" else 0):
            async with self.db.call():
                await asyncio.sleep(0.01)

    def do(self, step):
        async def run():
            result = step()
            return await result if asyncio.iscoroutine(result) else result

        return self.runner.run(run())

    @rule(
        tenant=st.sampled_from("abc"),
        keys=st.integers(0, 3),
        act=st.sampled_from(ACTS),
        more=st.sampled_from([0, 2, 70]),
    )
    def send(self, tenant, keys, act, more):
        def put():
            for index in range(1 + more):
                number, key = len(self.sent), index % keys if keys else None
                self.sent[number] = (None if key is None else (tenant, key), "return" if index else act)
                self.harness.put("in", Item(number=number, key=key), key=key, headers={"tenant": tenant})

        self.do(put)

    @rule(seconds=st.sampled_from([0, 0.005, 0.2, 0.7, 3]))
    def wait(self, seconds):
        self.do(lambda: asyncio.sleep(seconds))

    @rule(level=st.sampled_from(list(Level)))
    def force(self, level):
        self.do(lambda: self.harness.force_level(level))

    @rule(crash=st.booleans())
    def restart(self, crash):
        self.do(lambda: self.harness.restart(crash=crash))

    @invariant()
    def holds(self):
        assert not self.faults
        assert 0 <= self.harness.engine.governor.bulkheads["db"].in_flight <= LIMIT

    def teardown(self):
        if not hasattr(self, "harness"):
            return
        harness = self.harness
        try:
            self.do(lambda: harness.force_level(None))
            self.do(lambda: until(lambda: harness.pending("in") == 0, 300))
            self.holds()
            intake = harness.engine.intakes["in"]
            assert (intake.holding.held, intake.holding.bytes, intake.lanes.held) == ({}, 0, 0)
            assert not any(one.in_flight for one in harness.engine.governor.bulkheads.values())
        finally:
            self.do(harness.__aexit__)
            self.runner.close()
        parked = {
            Item.model_validate_json(outcome.message.body).number: outcome.reason
            for outcome in harness.parked
        }
        assert self.finished.keys() | parked.keys() == self.sent.keys()
        assert all(self.sent[number][1] == "park" or reason == "crash" for number, reason in parked.items())
        for key in {key for key, _ in self.sent.values()} - {None}:
            numbers = [number for number in self.finished if self.sent[number][0] == key]
            assert numbers == sorted(numbers)


TestEngine = Engine.TestCase
TestEngine.settings = settings(stateful_step_count=25)
