"""The tables of `tidegate top`: the workers' answers, added up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from rich.console import Group, RenderableType
from rich.text import Text

from tidegate.cli.output import counted, table
from tidegate.operations.desk import RollCall
from tidegate.operations.orders import Order
from tidegate.operations.throttle import THROTTLE
from tidegate.operations.wire import Answer
from tidegate.overload.levels import Level
from tidegate.telemetry.snapshot import DependencyStatus, SourceStatus, Status
from tidegate.text import inert, span_text

Row = Sequence[object]
_STYLES = ("green", "yellow", "dark_orange", "red", "bold red")
_TENANTS = _TENANT_ORDERS = 8


def fleet_view(group: str, roll: RollCall, orders: Sequence[Order]) -> RenderableType:
    known = [(answer, answer.status) for answer in roll.answers if answer.status]
    sources: dict[str, list[SourceStatus]] = defaultdict(list)
    dependencies: dict[str, list[DependencyStatus]] = defaultdict(list)
    for answer, status in known:
        for source in status.sources:
            sources[f"{source.name} (replay)" if answer.replay else source.name].append(source)
        # The private dependency of a handler that has others is no more than its `max_concurrency`.
        handlers = [handler for source in status.sources for handler in source.handlers]
        used = ([name for name in handler.dependencies if name != THROTTLE] for handler in handlers)
        hidden = {names[-1] for names in used if len(names) > 1}
        for dependency in (each for each in status.dependencies if each.name != THROTTLE):
            if dependency.name not in hidden or dependency.level or dependency.rate_limit is not None:
                dependencies[dependency.name].append(dependency)

    title = f"{group}: {counted(len(roll.answers), 'worker') if roll.answers else 'no worker answers'}"
    parts: list[RenderableType] = [Text(inert(title), "bold")]
    of_tenants = [order for order in orders if order.tenant]
    shown = [order for order in orders if not order.tenant] + of_tenants[:_TENANT_ORDERS]
    parts += [Text(inert(f"Order: {order}"), "yellow") for order in shown]
    if more := len(orders) - len(shown):
        parts.append(Text(f"Orders: {counted(more, 'more tenant pause')}. See `tidegate orders`", "yellow"))
    troubles = {
        (name, *each) for name, found in sources.items() for one in found for each in one.troubles.items()
    }
    parts += [
        Text(inert(f"Trouble: {name} ({code}): {text}"), "red") for name, code, text in sorted(troubles)
    ]
    silent = [(name, "", "", ("no answer", "red")) for name in roll.silent]
    sections: list[tuple[str, Iterable[Row]]] = [
        ("SOURCE|>MSG/S|>LAG|>AGE|>HELD|>DEFERRED|>PARKED|STATE", map(_source, sorted(sources.items()))),
        (
            "DEPENDENCY|LEVEL|>CALLS|>LIMIT|>RATE|>LATENCY|STATE",
            map(_dependency, sorted(dependencies.items())),
        ),
        ("HEAVIEST TENANT|SOURCE|>HELD|>SET ASIDE|STATE", islice(_tenants(sources), _TENANTS)),
        ("WORKER|LEVEL|>MSG/S|STATE", [*(_worker(*each) for each in known), *silent]),
    ]
    for headings, rows in sections:
        if rows := list(rows):
            parts += [Text(), table(headings.split("|"), rows)]
    return Group(*parts)


def _level(level: Level) -> tuple[str, str]:
    return str(level), _STYLES[level]


def _states(states: Iterable[str], usual: str) -> tuple[str, str]:
    unusual = sorted(set(filter(None, states)))
    return (", ".join(unusual), "yellow") if unusual else (usual, "")


def _source(named: tuple[str, list[SourceStatus]]) -> Row:
    name, parts = named
    handlers = [handler for part in parts for handler in part.handlers]
    states = [f"paused ({each.paused})" if each.paused else "reduced" * each.reduced for each in handlers]
    states += [reason for part in parts for reason in part.troubles]
    backlogs = [part.backlog for part in parts if part.backlog is not None]
    age = max(part.queue_age for part in parts)
    return (
        name,
        f"{sum(part.rate for part in parts):,.0f}",
        f"{sum(backlogs):,}" if backlogs else "?",
        span_text(age) if age else "-",
        f"{sum(part.held for part in parts):,}",
        f"{sum(sum(part.deferred.values()) for part in parts):,}",
        f"{sum(sum(part.parked.values()) for part in parts):,}",
        _states(states, "running" if any(part.owns for part in parts) else "no owner"),
    )


def _dependency(named: tuple[str, list[DependencyStatus]]) -> Row:
    name, parts = named
    worst = max(parts, key=lambda part: (part.level, not part.cause.endswith("other workers")))
    rates = [part.rate_limit for part in parts if part.rate_limit is not None]
    states = ["breaker open" * part.breaker_open or "at its rate" * part.rate_limited for part in parts]
    latency = max(part.latency for part in parts)
    return (
        name,
        _level(worst.level),
        sum(part.in_flight for part in parts),
        sum(part.limit for part in parts),
        f"{float(f'{sum(rates):.3g}'):g}/s" if rates else "-",
        span_text(latency) if latency else "-",
        _states([worst.cause, *states], "well"),
    )


def _tenants(sources: dict[str, list[SourceStatus]]) -> Iterator[Row]:
    held: Counter[tuple[str | None, str]] = Counter()
    aside: Counter[tuple[str | None, str]] = Counter()
    held_back: dict[tuple[str | None, str], str] = {}
    for source, parts in sources.items():
        for part in parts:
            for tenant in part.tenants:
                held[tenant.name, source] += tenant.held
                aside[tenant.name, source] += tenant.set_aside
                if tenant.stalled:
                    held_back.setdefault((tenant.name, source), f"set aside ({tenant.stalled})")
            for handler in part.handlers:
                held_back |= {(name, source): f"held back ({why})" for name, why in handler.held_back.items()}
    for key, _ in (held + aside).most_common():
        name = "(none)" if key[0] is None else key[0]
        yield name, key[1], f"{held[key]:,}", f"{aside[key]:,}", _states([held_back.get(key, "")], "running")


def _worker(answer: Answer, status: Status) -> Row:
    handlers = [handler for source in status.sources for handler in source.handlers]
    level, cause = max([(status.level, status.cause), *((each.level, each.cause) for each in handlers)])
    states = [cause, "stopping" * status.stopping, "disconnected" * (not status.connected)]
    return (
        f"{answer.worker} (replay {answer.replay})" if answer.replay else answer.worker,
        _level(level),
        f"{sum(source.rate for source in status.sources):,.0f}",
        _states(states, "well"),
    )
