"""Whether an app could start: its handlers, its connection, and the topics or queues that it needs."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tidegate.broker import Broker, Destination, Source
from tidegate.dependencies.dependency import Dependency
from tidegate.handler import Handler
from tidegate.overload.governor import Governor
from tidegate.runtime.engine import Engine
from tidegate.settings import Settings


@dataclass(frozen=True)
class SourceCheck:
    name: str
    ordered: bool
    handlers: dict[str, str]
    """The priority of each."""
    destinations: list[Destination]


@dataclass(frozen=True)
class Checkup:
    sources: list[SourceCheck]
    problems: list[str]
    """What would keep the app from consuming."""
    to_create: list[Destination]
    """Missing topics or queues, which the app creates itself if the broker lets it."""
    unmatched: list[str]
    """Patterns that match no source yet."""


async def examine(
    broker: Broker, settings: Settings, handlers: Sequence[Handler], dependencies: Iterable[Dependency]
) -> Checkup:
    """Creates nothing, and runs no handler, lifespan or signal."""
    names = [name for handler in handlers for name in handler.names]
    patterns = dict.fromkeys(pattern for handler in handlers for pattern in handler.patterns)
    existing = await broker.sources() if patterns else []
    names += [name for name in existing if any(pattern.fullmatch(name) for pattern in patterns)]

    governor = Governor(settings)
    engine = Engine(broker, governor, handlers, [])
    try:
        for dependency in dependencies:
            governor.add(dependency.name, dependency.settings)
        intakes = [engine.prepare(name) for name in dict.fromkeys(names)]
    finally:
        await engine.stop(0)
        governor.close()

    sources, problems, to_create = [], {}, {}
    wanted = [Source(intake.name, intake.labels.ordered, settings.create_sources) for intake in intakes]
    for intake, found in zip(intakes, await asyncio.gather(*map(broker.inspect, wanted)), strict=True):
        priorities = {route.handler.name: str(route.settings.priority) for route in intake.routes}
        sources.append(SourceCheck(intake.name, intake.labels.ordered, priorities, found))
        for each in found:
            if each.status == "unsafe":
                problems[each.name] = f"{each.name!r} is not safe as it is. It needs {each.needs}"
            elif each.status == "missing" and each.name == intake.name and not settings.create_sources:
                problems[each.name] = f"The source {each.name!r} does not exist. It needs {each.needs}"
            elif each.status == "missing":
                to_create[each.name] = each
    unmatched = [pattern.pattern for pattern in patterns if not any(map(pattern.fullmatch, existing))]
    return Checkup(sources, list(problems.values()), list(to_create.values()), unmatched)
