"""The operator's end of the fleet channel: giving orders, and asking the workers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from tidegate.broker import Broker
from tidegate.clock import running_clock
from tidegate.errors import BrokerError, ConfigError
from tidegate.operations import wire
from tidegate.operations.channel import Channel, send
from tidegate.operations.orders import Order, new_id
from tidegate.operations.tasks import background
from tidegate.operations.times import moment_text
from tidegate.operations.wire import MOST_WORKERS, Answer, Ask, Beat, Question

log = logging.getLogger("tidegate")

ANSWER_WITHIN = 2.0
# Well beyond the age of any answer.
_CLOCKS_DIFFER = 5 * ANSWER_WITHIN
# A worker that has not answered by then may have heard the question before the order, or not at all.
_ASK_AGAIN_AFTER = 0.75
# For an operator whose clock is ahead, when no worker is there to say that it still obeys the order.
_ERASE_AFTER = 3600.0
# A change leaves two orders at most, so this soon catches up, and takes a fraction of a second.
_ERASED_AT_ONCE = 100
# Half of what a worker keeps, so that a source's pause or a limit always has room. A confirmation lists them
# all, and at up to 160 characters a key it still fits in one message.
_MOST_WITH_TENANTS = 5000


@dataclass(frozen=True)
class RollCall:
    answers: list[Answer]
    """One for each worker, in the order of their names."""
    silent: list[str]
    """Workers that were heard of in the last few seconds, and did not answer."""


@dataclass(frozen=True)
class Receipt:
    given: list[Order]
    lifted: list[Order]
    standing: list[Order]
    """Every order in force afterwards."""
    obeyed: list[str]
    """The workers that confirmed the change."""
    unconfirmed: list[str]
    """Those that did not within 2 s. The change stands, and reaches them when they hear the channel again."""


class Desk:
    def __init__(self, broker: Broker) -> None:
        self.channel = Channel(broker, self._hear)
        self.kept: dict[str, bytes | None] = {}
        """The value of each watched key."""
        self._asked = ""
        self._answers: dict[str, Answer] = {}
        self._expected: set[str] = set()
        self._left: set[str] = set()
        self._heard = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def open(cls, broker: Broker, *watched: str) -> AsyncIterator[Desk]:
        desk = cls(broker)
        desk.kept = dict.fromkeys(watched)
        async with background(desk.channel.listen()):
            await desk.channel.opened()
            yield desk

    def orders(self) -> list[Order]:
        self.channel.book.drop_expired(running_clock().wall())
        return sorted(self.channel.book, key=lambda order: order.key)

    async def ask(
        self,
        *,
        status: bool = False,
        about: Question | None = None,
        enough: Callable[[Answer], bool] = lambda _: True,
    ) -> RollCall:
        """Returns as soon as every worker that another has heard of has answered, or else after 2 s."""
        ask = Ask(id=new_id(), status=status, about=about)
        self._asked, self._answers, self._expected, self._left = ask.id, {}, set(), set()

        async def everyone() -> None:
            while not (self._answers and all(map(enough, self._answers.values())) and not self._silent()):
                self._heard.clear()
                await self._heard.wait()

        now = running_clock().now
        deadline = None
        while deadline is None or now() < deadline:
            await send(self.channel.broker, wire.ASK, ask.pack())
            deadline = deadline or now() + ANSWER_WITHIN
            with suppress(TimeoutError):
                await asyncio.wait_for(everyone(), max(0.01, min(_ASK_AGAIN_AFTER, deadline - now())))
                break
        return RollCall([answer for _, answer in sorted(self._answers.items())], self._silent())

    async def change(self, changes: Mapping[str, Order | None]) -> Receipt:
        """Give the orders, or with `None` lift them, and see who obeys."""
        before = {order.key: order for order in self.orders()}
        adds_tenant = any(order and order.tenant and key not in before for key, order in changes.items())
        if adds_tenant and len(before) >= _MOST_WITH_TENANTS:
            raise ConfigError(
                f"{len(before):,} orders stand, so no more tenants can be paused. Resume some first"
            )
        for key, order in changes.items():
            await send(self.channel.broker, key, order.pack() if order else None, keep=True)

        def obeys(answer: Answer) -> bool:
            return all(answer.orders.get(key) == (order and order.id) for key, order in changes.items())

        async with self._erasing_expired(spare=changes):
            roll = await self.ask(enough=obeys)
        _compare_clocks(roll.answers)
        after = {order.key: order for order in self.orders()} | dict(changes)
        return Receipt(
            given=[order for order in changes.values() if order],
            lifted=[before[key] for key, order in changes.items() if order is None and key in before],
            standing=[order for order in after.values() if order],
            obeyed=[answer.worker for answer in roll.answers if obeys(answer)],
            unconfirmed=[answer.worker for answer in roll.answers if not obeys(answer)] + roll.silent,
        )

    @asynccontextmanager
    async def _erasing_expired(self, spare: Collection[str]) -> AsyncIterator[None]:
        """The channel cannot compare and set, so a renewal that crosses its key's erasure is given again.

        The block must make a round trip through the channel, by which time both have been heard.
        """
        channel, long_ago = self.channel, running_clock().wall() - _ERASE_AFTER
        old = [key for key, until in channel.book.expired.items() if until <= long_ago and key not in spare]
        del old[_ERASED_AT_ONCE:]
        erased: list[str] = []
        renewed: dict[str, Order] = {}
        channel.on_orders = lambda: renewed.update(
            {key: one for key in erased if (one := channel.book.get(key))}
        )
        # The change itself is stored, and the next one erases what this one could not.
        with suppress(BrokerError):
            answers = (await self.ask()).answers if old else []
            for key in old:
                if key in channel.book.expired and not any(key in answer.orders for answer in answers):
                    erased.append(key)
                    await send(channel.broker, key, None, keep=True)
        yield
        for key, order in list(renewed.items()):
            if channel.book.get(key) is None:
                await send(channel.broker, key, order.pack(), keep=True)

    def _silent(self) -> list[str]:
        return sorted(self._expected - self._answers.keys() - self._left)

    def _hear(self, key: str, value: bytes | None) -> None:
        if key in self.kept:
            self.kept[key] = value
        elif len(self._expected) + len(self._left) >= MOST_WORKERS + len(self._answers):
            return
        elif key == wire.ANSWER and (answer := Answer.unpack(value)) and answer.id == self._asked:
            if len(self._answers) < MOST_WORKERS:
                self._answers[answer.worker] = answer
                self._expected.update(answer.peers)
        elif key == wire.BEAT and (beat := Beat.unpack(value)):
            (self._left if beat.leaving else self._expected).add(beat.worker)
        self._heard.set()


def _compare_clocks(answers: list[Answer]) -> None:
    wall = running_clock().wall()
    for answer in answers:
        if answer.wall is not None and abs(answer.wall - wall) > _CLOCKS_DIFFER:
            log.warning(
                "The clocks differ, so an order with a duration ends early or late. "
                "It is %s here, and %s on the worker %r",
                moment_text(wall),
                moment_text(answer.wall),
                answer.worker,
            )
            return
