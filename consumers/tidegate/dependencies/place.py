"""A `call()` block's place inside a door, which it gives up while a block nested in it waits."""

from contextvars import ContextVar

lazy from tidegate.dependencies.door import Door


class Place:
    def __init__(self, door: Door, deadline: float) -> None:
        self.deadline = deadline
        """When the block times out."""
        self._door = door
        self._absences = 0

    def leave(self) -> None:
        self._absences += 1
        if self._absences == 1:
            self._door.leave()

    def come_back(self) -> None:
        self._absences -= 1
        if not self._absences:
            self._door.inside += 1


WITHIN: ContextVar[tuple[Place, ...]] = ContextVar("tidegate_within", default=())
"""The blocks around the running code."""
