"""What one measurement is given, and what it gives back."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from .workloads import Workload


@dataclass(frozen=True)
class Job:
    workload: Workload
    url: str
    group: str
    sources: list[str]
    spare: str | None
    """An empty source, for the workloads that move messages."""
    seconds: float
    profile: str | None = None
    """The file for cProfile's figures."""

    @property
    def on_kafka(self) -> bool:
        return self.url.startswith("kafka")

    @property
    def server(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def ordered(self) -> bool:
        return self.workload.backlog.keys > 0

    @property
    def waits(self) -> bool:
        """Whether the work has waits, so that it pays to handle many messages at once."""
        return self.workload.handler in ("io", "flaky")


@dataclass(frozen=True)
class Result:
    figures: dict[str, float] = field(default_factory=dict)
    problem: str = ""
    """Why there are no figures. It starts with "failed", "cannot" or "not installed"."""


class Cannot(Exception):
    """The contender has no at-least-once way to do this workload."""
