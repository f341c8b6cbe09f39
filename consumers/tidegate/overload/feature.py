"""Brownout: optional work that is switched off under overload."""

from collections.abc import Callable

from tidegate.dependencies.dependency import RUNNER
from tidegate.overload.governor import Governor
from tidegate.overload.levels import Level


class Feature:
    """Made by `app.feature`."""

    def __init__(self, name: str, off_at: Level | None, governor: Callable[[], Governor]) -> None:
        self.name = name
        self._off_at = off_at
        self._governor = governor

    @property
    def enabled(self) -> bool:
        """Judged by the running handler's level, or outside handlers by the highest level of all."""
        governor, runner = self._governor(), RUNNER.get()
        level = runner.level if runner else None
        if level is None:
            level = governor.level(list(governor.bulkheads))
        return governor.policy[level].features if self._off_at is None else level < self._off_at

    def __bool__(self) -> bool:
        return self.enabled
