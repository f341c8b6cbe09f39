"""The time, real or virtual."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

# Any fixed date serves as the start of virtual time; a plausible one keeps timestamps printable.
_VIRTUAL_EPOCH = 1_800_000_000.0


class Clock(NamedTuple):
    now: Callable[[], float]
    """Monotonic seconds, for everything that stays in this process."""
    wall: Callable[[], float]
    """Seconds since 1970, for everything that is stored or sent."""
    virtual: bool


def running_clock() -> Clock:
    """The clock of the running loop: virtual under looptime, else the system's.

    `loop.time` will not do for real loops, because uvloop's moves only between callbacks, in whole
    milliseconds.
    """
    loop = asyncio.get_running_loop()
    if getattr(loop, "looptime_on", False):
        return Clock(loop.time, lambda: _VIRTUAL_EPOCH + loop.time(), virtual=True)
    return Clock(time.monotonic, time.time, virtual=False)
