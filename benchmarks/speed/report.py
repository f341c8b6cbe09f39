"""A row of results, as Markdown and as JSON."""

import statistics
from dataclasses import dataclass, field

from .contenders import Contender
from .job import Result
from .workloads import Workload

_MAIN_FIGURE = {"latency": "p99_ms", "idle": "cpu_percent"}
LEGEND = (
    "Medians. Messages a second ± half the range of the runs (none after a single run), "
    "and CPU time a message. A ratio above 1 is in Tidegate's favour."
)


@dataclass
class Row:
    workload: Workload
    broker: str
    runs: dict[Contender, list[Result]] = field(default_factory=dict)

    @property
    def figure(self) -> str:
        """The one that ranks the contenders."""
        return _MAIN_FIGURE.get(self.workload.mode, "rate")

    def problem(self, contender: Contender) -> str:
        """One bad run is enough to take a contender's figures out of the row."""
        return next((run.problem for run in self.runs[contender] if run.problem), "")

    def medians(self, contender: Contender) -> dict[str, float]:
        runs = self.runs[contender]
        names = () if self.problem(contender) else runs[0].figures
        return {name: statistics.median(run.figures[name] for run in runs) for name in names}

    def best(self, role: str) -> Contender | None:
        able = [each for each in self.runs if each.role == role and not self.problem(each)]
        return max(able, key=self._merit, default=None)

    def ratio(self, role: str) -> float | None:
        ours, theirs = self.best("tidegate"), self.best(role)
        return self._merit(ours) / self._merit(theirs) if ours and theirs else None

    def _merit(self, contender: Contender) -> float:
        value = self.medians(contender)[self.figure]
        return value if self.figure == "rate" else 1 / value

    def _cell(self, contender: Contender) -> str:
        if problem := self.problem(contender):
            return problem
        medians = self.medians(contender)
        values = [run.figures[self.figure] for run in self.runs[contender]]
        spread = f" ±{(max(values) - min(values)) / 2 / medians[self.figure]:.0%}" if values[1:] else ""
        form = {
            "rate": "{rate:,.0f}{spread}, {cpu_us:.1f} µs",
            "p99_ms": "p50 {p50_ms:.2f} ms, p99 {p99_ms:.2f} ms{spread}",
            "cpu_percent": "{cpu_percent:.2f}% of a core{spread}",
        }[self.figure]
        return form.format(spread=spread, **medians)

    def markdown(self) -> str:
        ratios = [self.ratio("peer"), self.ratio("bare")]
        cells = [*map(self._cell, self.runs), *("" if each is None else f"{each:.2f}x" for each in ratios)]
        return _line([self.workload.title, self.broker, *cells])

    def json(self) -> dict[str, object]:
        return {
            "workload": self.workload.name,
            "broker": self.broker,
            "to_best_peer": self.ratio("peer"),
            "to_bare_client": self.ratio("bare"),
            "contenders": {
                contender.name: {
                    "problem": self.problem(contender) or None,
                    "medians": self.medians(contender),
                    "runs": [run.figures for run in runs if run.figures],
                }
                for contender, runs in self.runs.items()
            },
        }


def heading(contenders: list[Contender]) -> str:
    titles = ["Workload", "Broker", *(each.name for each in contenders), "To best peer", "To bare client"]
    return f"\n{_line(titles)}\n{'|---' * len(titles)}|"


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
