"""Work outside handlers: its priority, its dependencies, and what the policy table says of it now."""

import math
from collections.abc import Sequence
from typing import Self

from tidegate.dependencies.bulkhead import Bulkhead
from tidegate.dependencies.place import Place
from tidegate.overload.governor import Governor
from tidegate.overload.levels import Level
from tidegate.overload.policy import REDUCED_SHARE, Action


class Admission:
    """It is also a `Runner`, which gives its priority to `call()` blocks and its level to features."""

    deadline = math.inf
    permits = ()

    def __init__(self, governor: Governor, rank: int, uses: Sequence[str]) -> None:
        self.governor = governor
        self.rank = rank
        self.caller = rank, None
        self.uses = uses
        self._bulkheads = [governor.bulkheads[name] for name in uses]

    @property
    def level(self) -> Level:
        return self.governor.level(self.uses)

    def ask(self, now: float) -> Action:
        """What the policy says. Asking also tells lower priorities that the dependencies are wanted."""
        for bulkhead in self._bulkheads:
            bulkhead.wanted[self.rank] = now
        return self.governor.action(self.level, self.rank, self._bulkheads)

    def fits_reduced(self) -> bool:
        return all(
            one.in_flight < one.limit * REDUCED_SHARE and one.door.running < one.door.limit * REDUCED_SHARE
            for one in self._bulkheads
        )

    @property
    def abandoned(self) -> bool:
        return False

    def run(self) -> Self:
        return self

    def hand_over(self, bulkhead: Bulkhead) -> None:
        """A request starts with no permit."""

    def nests(self, bulkhead: Bulkhead) -> None:
        pass

    def waited(self, seconds: float) -> None:
        pass

    def limit_thread(self, blocks: Sequence[Place]) -> None:
        pass

    def call_succeeded(self, bulkhead: Bulkhead) -> None:
        pass

    def call_failed(self, bulkhead: Bulkhead, error: BaseException, started: float) -> None:
        bulkhead.call_failed(error, started)
