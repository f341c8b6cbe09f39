"""Overload levels and priorities."""

from enum import IntEnum
from typing import Literal, get_args


class Level(IntEnum):
    NORMAL = 0
    ELEVATED = 1
    DEGRADED = 2
    SEVERE = 3
    CRITICAL = 4

    def __str__(self) -> str:
        return self.name


Priority = Literal["urgent", "high", "default", "background", "optional"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
"""Highest first. A priority's index here is its *rank*."""
