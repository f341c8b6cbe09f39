"""Runs a scenario: real apps on the memory broker, with time that jumps over every wait."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, nullcontext
from functools import cache
from typing import Any

import looptime

from tidegate.app import App, ConfigFile
from tidegate.dependencies.dependency import Dependency
from tidegate.overload.thresholds import DEFAULTS
from tidegate.settings import sections_for
from tidegate.simulation.results import DependencyResult, Result, Second, SourceResult, quantile
from tidegate.simulation.scenario import Model, Scenario, State
from tidegate.simulation.service import Service, arrivals, unloaded_median
from tidegate_memory import Memory

_GROUP = "simulation"
_HEAD_START = 5000
"""A backlog is published as it is needed, ahead of each replica by this many messages at the start..."""
_SURPLUS = 1.3
"""...and then this much faster than it can be handled, so that no partition runs dry."""


def simulate(
    scenario: Scenario,
    config: ConfigFile = None,
    seed: int = 0,
    on_second: Callable[[], None] = lambda: None,
    **settings: Any,
) -> Result:
    """`settings` are those of `App`, and the file `config` and the environment go over them."""
    log = logging.getLogger("tidegate")
    with ExitStack() as stack:
        # The engine's jitter and tenacity's come from the shared generator.
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        runner = stack.enter_context(
            asyncio.Runner(loop_factory=lambda: looptime.new_event_loop(noop_cycles=0))
        )

        async def main() -> Result:
            return await _Simulation(scenario, seed).run(config, settings, on_second)

        return runner.run(main())


class _Simulation:
    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._scenario = scenario
        self._loop = asyncio.get_running_loop()
        self._random = random.Random(seed)
        self._broker = Memory(f"memory://?partitions={scenario.replicas}")
        self._services = {
            name: Service(model, random.Random(f"{seed} {name}"))
            for name, model in scenario.dependencies.items()
        }
        self._unpublished = {name: traffic.backlog for name, traffic in scenario.sources.items()}
        self._counted = dict.fromkeys(scenario.sources, 0)
        self._unloaded: Callable[[Model], float] = cache(unloaded_median)
        self._result = Result(
            {name: DependencyResult() for name in scenario.dependencies},
            {name: SourceResult() for name in scenario.sources},
        )

    async def run(
        self, config: ConfigFile, settings: dict[str, Any], on_second: Callable[[], None]
    ) -> Result:
        scenario = self._scenario
        apps = [self._app(config, settings) for _ in range(scenario.replicas)]
        async with AsyncExitStack() as stack:
            for app in apps:
                await stack.enter_async_context(app.running(broker=self._broker.twin()))
            for source in scenario.sources:
                self._publish_backlog(source, _HEAD_START * scenario.replicas)
            began = self._loop.time()
            for start, end in scenario.phases():
                for second in range(start, end):
                    state = scenario.at(second)
                    self._advance(state)
                    await asyncio.sleep(began + second + 1 - self._loop.time())
                    self._record(state, apps)
                    on_second()
                for name, result in self._result.dependencies.items():
                    result.end_phase(state.dependencies[name])
        return self._result

    def _app(self, config: ConfigFile, settings: dict[str, Any]) -> App:
        scenario, app = self._scenario, App(**settings)
        for name, model in scenario.dependencies.items():
            app.dependency(name, timeout=model.timeout)
        for source, traffic in scenario.sources.items():
            handler = self._handler(source, app.dependencies[scenario.uses(source)])
            app.handler(source, name=source, priority=traffic.priority, uses=scenario.uses(source))(handler)
        # Settings written for a real service also name things that the scenario leaves out.
        given = app.configure(config, group=_GROUP, metrics=None, grace=0)
        self._result.ignored = []
        known = {
            "sources": [*scenario.sources],
            "dependencies": [*scenario.dependencies],
            "signals": [*DEFAULTS],
        }
        for table, names in known.items():
            sections = getattr(given, table)
            for key in list(sections):
                if not any(sections_for(name, {key: key}) for name in names):
                    del sections[key]
                    self._result.ignored.append(f"{table}.{key}")
        return app

    def _handler(self, source: str, dependency: Dependency) -> Callable[[bytes], Any]:
        service, result = self._services[dependency.name], self._result.sources[source]
        lead = self._scenario.sources[source].lead

        async def handle(body: bytes) -> None:
            if lead:
                await asyncio.sleep(lead * self._random.uniform(0.5, 1.5))
            async with dependency.call() if lead else nullcontext():
                await service.call()
            result.handled += 1
            if published := float(body):
                result.waits.append(self._loop.time() - published)

        return handle

    def _advance(self, state: State) -> None:
        for name, service in self._services.items():
            service.advance(state.dependencies[name], 1)
        for source, traffic in state.sources.items():
            self._publish_backlog(source, _SURPLUS * state.dependencies[self._scenario.uses(source)].capacity)
            for delay in arrivals(self._random, traffic.rate, 1):
                self._loop.call_later(delay, self._publish, source)

    def _publish(self, source: str) -> None:
        self._broker.append(source, b"%016.6f" % self._loop.time())

    def _publish_backlog(self, source: str, most: float) -> None:
        count = min(self._unpublished[source], int(most) + 1)
        self._unpublished[source] -= count
        for _ in range(count):
            self._broker.append(source, b"0" * 16)

    def _record(self, state: State, apps: list[App]) -> None:
        for source, result in self._result.sources.items():
            result.backlog.append(self._broker.unsettled(source, _GROUP) + self._unpublished[source])
        for name, service in self._services.items():
            goodput = waiting = 0
            for source, result in self._result.sources.items():
                if self._scenario.uses(source) == name:
                    goodput += result.handled - self._counted[source]
                    waiting += result.backlog[-1]
                    self._counted[source] = result.handled
            bulkheads = [app.governor().bulkheads[name] for app in apps]
            waiting -= sum(bulkhead.in_flight for bulkhead in bulkheads)
            model = state.dependencies[name]
            second = Second(
                capacity=model.capacity,
                goodput=goodput,
                possible=min(model.capacity, goodput + max(waiting, 0)),
                limit=sum(bulkhead.limit for bulkhead in bulkheads),
                level=max(app.dependencies[name].level for app in apps),
                latency=quantile(service.latencies, 0.5),
                unloaded=self._unloaded(model),
            )
            self._result.dependencies[name].record(second, service.latencies)
            service.latencies = []
