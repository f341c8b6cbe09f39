"""What a simulation is made of, and how it changes over time."""

from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from tidegate.errors import ConfigError
from tidegate.overload.levels import Priority
from tidegate.schema import Schema, Word, suggestion
from tidegate.settings import read_toml
from tidegate.units import Duration, PositiveDuration, Rate, per_second

_FOLDER = Path(str(files("tidegate.simulation") / "scenarios"))
_MOST_CALLS = 20_000_000
"""The memory broker keeps every message, in about 200 bytes."""

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,100}$")]
RateOrZero = Annotated[float, BeforeValidator(lambda value: per_second(value, or_zero=True))]


class Model(Schema):
    """A dependency: a pool of workers behind a first-come, first-served queue."""

    workers: int = Field(20, ge=1, le=100_000)
    service: PositiveDuration = Field(0.05, ge=1e-5, description="Mean time that a worker spends on a call.")
    spread: float = Field(0.4, ge=0, le=5, description="Its standard deviation, over its mean.")
    network: Duration = Field(0, description="Time added to each call, with no worker held.")
    dear_share: float = Field(0, ge=0, le=1)
    dear_factor: float = Field(20, ge=1, le=10_000)
    thrash: float = Field(0, ge=0, le=100, description="Extra service time for each queued call a worker.")
    queue: int | None = Field(None, ge=0, description="Calls that may wait. Any more get a 429.")
    quota: Rate | None = Field(None, description="Calls let in a second. Any more get a 429.")
    errors: float = Field(0, ge=0, le=1, description="Share of calls that fail.")
    outside: RateOrZero = Field(0, description="Calls from other clients, which never slow down.")
    timeout: PositiveDuration = Field(2.0, description="When our side gives up. The work goes on.")

    @property
    def mean_service(self) -> float:
        return self.service * (1 + self.dear_share * (self.dear_factor - 1))

    @property
    def call_time(self) -> float:
        return self.mean_service + self.network

    @property
    def capacity(self) -> float:
        """The most successful calls a second that we could get."""
        spare = max(self.workers / self.mean_service - self.outside, 0)
        return min(spare, self.quota or spare) * (1 - self.errors)


class Traffic(Schema):
    """A source, and a handler that makes one call for each of its messages."""

    uses: Name | None = Field(None, description="The dependency. Needed if there are several.")
    priority: Word[Priority] = "default"
    backlog: int = Field(0, ge=0, le=10**12, description="Messages that are waiting at the start.")
    rate: RateOrZero = Field(0, description="Messages that arrive, at random moments.")
    lead: Duration = Field(0, description="Mean time of the handler's other work, before its `call()` block.")


class Change(Schema):
    at: PositiveDuration
    over: Duration = Field(0, description="Move there gradually, in this time.")
    dependencies: dict[str, Model] = Field(default_factory=dict)
    sources: dict[str, Traffic] = Field(default_factory=dict)


class State(NamedTuple):
    dependencies: dict[str, Model]
    sources: dict[str, Traffic]


class Scenario(Schema):
    description: str = ""
    duration: PositiveDuration = Field(60.0, ge=1, le=86_400)
    replicas: int = Field(1, ge=1, le=64)
    dependencies: dict[Name, Model] = Field(min_length=1, max_length=8)
    sources: dict[Name, Traffic] = Field(min_length=1, max_length=8)
    changes: list[Change] = Field(default_factory=list, max_length=100)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, traffic in self.sources.items():
            if traffic.uses is None and len(self.dependencies) > 1:
                raise ValueError(f"source {name!r} needs `uses`, since there are several dependencies")
            _known("dependency", [self.uses(name)], self.dependencies)
        if any(a + 1 > b for a, b in pairwise([0, *(change.at for change in self.changes), self.duration])):
            raise ValueError("changes must be in order, and at least 1 s from each other and from both ends")
        for change in self.changes:
            _known("dependency", list(change.dependencies), self.dependencies)
            _known("source", list(change.sources), self.sources)
            if any(traffic.model_fields_set - {"rate"} for traffic in change.sources.values()):
                raise ValueError("only the `rate` of a source can change")
            if any("timeout" in model.model_fields_set for model in change.dependencies.values()):
                raise ValueError("the `timeout` of a dependency cannot change")
        if self._calls() > _MOST_CALLS:
            raise ValueError(
                f"that is over {_MOST_CALLS:,} calls: shorten `duration`, or scale the rates down"
            )
        return self

    def uses(self, source: str) -> str:
        return self.sources[source].uses or next(iter(self.dependencies))

    def phases(self) -> list[tuple[int, int]]:
        """The stretches between changes, in whole seconds."""
        return list(pairwise([0, *(_whole(change.at) for change in self.changes), _whole(self.duration)]))

    def at(self, time: float) -> State:
        state = State(dict(self.dependencies), dict(self.sources))
        for change in self.changes:
            if (elapsed := time - _whole(change.at)) >= 0:
                done = min((elapsed + 1) / change.over, 1) if change.over else 1
                for name, model in change.dependencies.items():
                    state.dependencies[name] = _moved(state.dependencies[name], model, done)
                for name, traffic in change.sources.items():
                    state.sources[name] = _moved(state.sources[name], traffic, done)
        return state

    def _calls(self) -> float:
        """Rates are straight lines between the ends of ramps, so each stretch counts as its middle."""
        ramp_ends = [min(change.at + change.over, self.duration) for change in self.changes]
        edges = sorted({0, self.duration, *(change.at for change in self.changes), *ramp_ends})
        arriving, capacity = 0.0, dict.fromkeys(self.sources, 0.0)
        for start, end in pairwise(map(_whole, edges)):
            models, sources = self.at((start + end - 1) / 2)
            rates = [model.outside for model in models.values()] + [one.rate for one in sources.values()]
            arriving += (end - start) * sum(rates)
            for name in sources:
                capacity[name] += (end - start) * models[self.uses(name)].capacity
        return arriving + sum(min(one.backlog, capacity[name]) for name, one in self.sources.items())


def built_in() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def load_scenario(name: str) -> Scenario:
    """A built-in scenario by its name, or else a TOML file by its path."""
    plain = name.strip().lower().replace("_", "-")
    path = _FOLDER / f"{plain}.toml" if plain in built_in() else Path(name)
    if not path.suffix and not path.is_file():
        raise ConfigError(f"There is no scenario or file {name!r}{suggestion(plain, built_in())}")
    return Scenario.check(read_toml(path), name)


def _whole(time: float) -> int:
    """Halves go up, so that times a second apart stay apart. `round` takes both 1.5 and 2.5 to 2."""
    return int(time + 0.5)


def _known(kind: str, names: list[str], known: dict[str, Any]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"there is no {kind} {name!r}{suggestion(name, list(known))}")


def _moved[S: Schema](old: S, new: S, done: float) -> S:
    values = new.given()
    for key, value in values.items():
        if done < 1 and (before := getattr(old, key)) is not None:
            between = before + (value - before) * done
            values[key] = round(between) if key in ("workers", "queue") else between
    return old.model_copy(update=values)
