"""The handlers that every contender calls. Each notes its message's number, and all checking comes later."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from time import monotonic_ns
from typing import Any

from pydantic import BaseModel

from .workloads import IO_SECONDS, NUMBER, RETRY_WAIT, Workload

handled: list[Any] = []
"""The number of each finished message, as digits or an integer. For latency, when it started and was sent."""
overlaps: list[int] = []
"""The messages that started while another of their key was running."""
moving: set[bool] = set()
"""Filled when a redrive has taken its first message, which starts the clock."""
_note = handled.append

Plain = Callable[[Any], None]
Async = Callable[[Any], Awaitable[None]]


class Charge(BaseModel):
    n: int
    account: str
    cents: int
    note: str


class Flaky(Exception):
    pass


def plain(workload: Workload) -> Plain:
    """For a contender that calls a function with each body. There is none for the work that waits."""

    def empty(body: bytes) -> None:
        _note(body[NUMBER])

    def model(body: bytes) -> None:
        _note(Charge.model_validate_json(body).n)

    def latency(body: bytes) -> None:
        _note((monotonic_ns(), int(body[NUMBER])))

    return latency if workload.mode == "latency" else model if workload.handler == "model" else empty


def coroutine(workload: Workload) -> Async:
    """For a contender that awaits a function with each body."""
    running: set[int] = set()
    failed: set[int] = set()

    async def empty(body: bytes) -> None:
        _note(body[NUMBER])

    async def model(body: bytes) -> None:
        _note(Charge.model_validate_json(body).n)

    async def latency(body: bytes) -> None:
        _note((monotonic_ns(), int(body[NUMBER])))

    async def io(body: bytes) -> None:
        number = int(body[NUMBER])
        key = number % workload.backlog.keys
        if key in running:
            overlaps.append(number)
        running.add(key)
        await asyncio.sleep(IO_SECONDS)
        running.discard(key)
        _note(number)

    async def flaky(body: bytes) -> None:
        number = int(body[NUMBER])
        # A multiplier that spreads the failures over all partitions, as a plain remainder would not.
        if number * 7919 % 1009 < 101 and number not in failed:
            failed.add(number)
            raise Flaky
        _note(number)

    if workload.mode == "latency":
        return latency
    return {"model": model, "io": io, "flaky": flaky}.get(workload.handler, empty)


async def typed(charge: Charge) -> None:
    """For a framework that decodes by annotation."""
    _note(charge.n)


async def batch(bodies: list[bytes]) -> None:
    plain_batch(bodies)


def plain_batch(bodies: list[bytes]) -> None:
    handled.extend([body[NUMBER] for body in bodies])


def start_moving() -> None:
    moving.add(True)


def by_hand(workload: Workload) -> Callable[[Any, bytes], Awaitable[None]]:
    """Key order and retries as users write them where a framework has neither. Takes a key and a body."""
    handle = coroutine(workload)
    locks: defaultdict[Any, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def in_key_order(key: Any, body: bytes) -> None:
        async with locks[key]:
            await handle(body)

    async def retried(key: Any, body: bytes) -> None:
        try:
            await handle(body)
        except Flaky:
            await asyncio.sleep(RETRY_WAIT)
            await handle(body)

    return retried if workload.handler == "flaky" else in_key_order
