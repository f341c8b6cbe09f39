"""Telling when stalls of the event loop keep getting a worker dropped."""

import asyncio
from types import SimpleNamespace

import pytest

from tidegate.stalls import Stalls

virtual = pytest.mark.looptime(noop_cycles=0)


class Worker:
    """That a broker drops after 10 s, on a clock that can jump."""

    def __init__(self):
        loop = asyncio.get_running_loop()
        self._skipped, self._stalls = 0, Stalls(10)
        self._stalls._loop = SimpleNamespace(
            time=lambda: loop.time() + self._skipped, call_later=loop.call_later
        )

    async def dropped(self, stall, *, after=60, noticed=0):
        await asyncio.sleep(after)
        self._skipped += stall
        await asyncio.sleep(noticed)
        return self._stalls.dropped()


@virtual
async def test_repeated_stalls_count_until_a_drop_with_another_cause():
    worker = Worker()
    assert await worker.dropped(40) == 0
    assert 40 <= await worker.dropped(40, noticed=6) <= 45
    assert 1000 <= await worker.dropped(1000) <= 1005
    assert await worker.dropped(0, after=1) == 0
    assert await worker.dropped(40) == 0


@virtual
async def test_stalls_that_are_far_apart_or_caused_no_drop_change_nothing():
    worker = Worker()
    assert await worker.dropped(40) == 0
    assert await worker.dropped(40, after=4000) == 0
    assert await worker.dropped(40, noticed=60) == 0
