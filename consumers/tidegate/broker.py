"""The contract between the framework and an adapter.

An adapter moves messages and stores state; it decides nothing. Every method runs on the event loop.
Synchronous ones never block or raise. Asynchronous ones raise `BrokerError`, and may be cancelled.

    Broker.subscribe(source, sink) -> Subscription        lasts until it is closed
        sink.assigned(Assignment)                         one epoch of ownership
            sink.deliver(messages)  ...  assignment.settle(message)
        await sink.revoke(within)                         then the next epoch, if any
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from tidegate.errors import ConfigError
from tidegate.history import History
from tidegate.message import Message
from tidegate.reasons import Reason

DELAY_TIERS = (0, 1, 8, 64, 512)
"""Seconds that a delayed copy can wait in one hop. An hour takes 7 hops, a minute at most 11."""


def delay_tier(seconds: float) -> int:
    """The longest tier that is not longer than `seconds`."""
    return max(tier for tier in DELAY_TIERS if tier <= max(seconds, 0))


def side_name(source: str, group: str, purpose: str) -> str:
    return f"{source}.{group}.{purpose}"


@dataclass(frozen=True)
class Replay:
    """A bounded part of a source, read outside the group, with a checkpoint of its own under `name`.

    The range is fixed when the name is first used. Failures are delayed in the replay's own
    destinations, and parked with the group's.
    """

    name: str
    since: float | None = None
    until: float | None = None
    offsets: Mapping[int, range] = field(default_factory=dict)
    queue: str | None = None
    """On RabbitMQ, the backlog queue to drain or the stream to read in place of the source."""


@dataclass(frozen=True)
class Source:
    name: str
    ordered: bool = False
    """Whether keys must keep their order, which takes one owner at a time for each partition or queue."""
    create: bool = False
    """Create the source when it is missing. Otherwise wait for it, and report `MISSING_SOURCE`."""
    replay: Replay | None = None


class Assignment(Protocol):
    """This worker's share of a source, from one `Sink.assigned` to the end of the next `Sink.revoke`.

    A message is *held* from its delivery until it is settled or set aside. Whatever is unsettled when
    the assignment ends goes to the next owner, in its first order. After the end, `settle`, `set_aside`
    and `recall` do nothing, and the asynchronous methods raise.
    """

    lease: float
    """`Clock.now` up to which no other worker can own these messages. Nothing starts after it.

    The adapter moves it forward whenever the broker proves that the ownership still stands.
    """

    lanes: Mapping[bytes, int]
    """A live view of the open lanes, each with the number of its messages not yet recalled.

    While a lane is open, the framework sets aside every later message that belongs to it. The adapter
    closes it once that is not needed for order, even after a crash. Lanes may be open from the start.
    """

    def settle(self, message: Message) -> None:
        """Never deliver this message again. Any order will do; it reaches the broker within a second."""

    async def remember(self, message: Message, history: History) -> None:
        """Store `history` for a held message, so that it comes with the message after a crash.

        Returns once it is durable. Calls made together share one round trip.
        """

    async def delay(self, message: Message, history: History, tier: int) -> None:
        """Store a copy that is delivered to this group, with `history`, after `tier` seconds.

        Returns once the broker has confirmed the copy; the framework then settles the original.
        """

    async def park(self, message: Message, history: History) -> None:
        """Like `delay`, but the copy stays until it is redriven or purged.

        With `Reason.COSTLY` it is kept apart instead, until `return_costly`.
        """

    def return_costly(self, count: int) -> None:
        """Deliver up to `count` costly messages, if there are any. Replaces the previous request."""

    def set_aside(self, lane: bytes, messages: Sequence[Message], ahead: Sequence[Message] = ()) -> bool:
        """Let go of held messages without finishing them, appending them to a lane.

        `ahead` is given when this opens the lane: its earlier messages, which stay held, and which
        must still come first after a crash. Messages may come from another lane, whose order they keep.
        All the held messages recalled from this very lane may be given too, to go back to its front.

        Returns `False`, having done nothing, if it cannot open one more lane or put messages back.
        Appending to an open lane always succeeds. Remembered histories are kept.
        """

    def recall(self, lane: bytes, count: int) -> None:
        """Deliver up to `count` messages from the front of a lane, soon, whatever `Sink.room` says.

        Replaces the previous request for that lane, and lapses when the lane closes.
        """


class Sink(Protocol):
    """The framework's end of one subscription."""

    def assigned(self, assignment: Assignment) -> None: ...

    def deliver(self, messages: list[Message], lane: bytes | None = None) -> None:
        """Hand over messages of the current assignment, in order; `lane` when they were recalled.

        May call the assignment's synchronous methods before it returns.
        """

    async def revoke(self, within: float) -> None:
        """End the assignment: start nothing more, and cancel what still runs after `within` seconds.

        Messages are still settled, remembered and copied until this returns. Pass 0 when ownership is
        already lost.
        """

    def room(self) -> int:
        """How many more messages to deliver now. After it was 0, `Subscription.refill` says when to ask."""

    def room_bytes(self) -> int:
        """The same in bytes, by `Message.size`. One message may overshoot it."""

    def trouble(self, reason: Reason, detail: str | None) -> None:
        """Report a lasting fault, or with `None` its end. Repeats are harmless. No secrets or payloads."""

    def vanished(self, count: int) -> None:
        """The source's own retention removed this many messages before they were handled."""


class Subscription(Protocol):
    def resize(self, read_ahead: int) -> None:
        """Set how many messages may be held. It starts at 0, which stops fetching but keeps membership.

        Called a few times a second at most. A broker that pushes makes this its prefetch.
        """

    def refill(self) -> None:
        """The sink has room again."""

    async def backlog(self) -> int:
        """Messages that wait on the broker for this worker: unread, set aside or delayed.

        A replay is complete when this is 0 and nothing is held.
        """

    async def close(self) -> None:
        """Store what was settled and give back the rest. The framework has drained the sink already."""


class Parked(NamedTuple):
    id: str
    """Names this parked copy, for as long as it is parked."""
    parked_at: float
    message: Message
    """With the history that it was parked with."""


class Parking(Protocol):
    """One pass over a source's parked messages. Looking, or dying halfway, changes nothing."""

    def __aiter__(self) -> AsyncIterator[Parked]:
        """Those parked when the pass began, oldest first, in bounded memory."""

    async def redrive(self, parked: Sequence[Parked]) -> None:
        """Deliver these to this group again, with no attempts, and then remove them."""

    async def purge(self, parked: Sequence[Parked]) -> None: ...


class Destination(NamedTuple):
    """A topic or queue that a source needs."""

    name: str
    status: Literal["ok", "missing", "unsafe"]
    needs: str
    """How to create it, or what to change."""


class Broker(ABC):
    """An adapter. Its constructor takes the URL first, checks it, and does no I/O."""

    keyed: bool = False
    """Whether a message's own key orders it unless the handler says otherwise."""

    @abstractmethod
    async def connect(self, group: str) -> None:
        """Fail within seconds, naming the cause. After a success, reconnect unaided for ever."""

    @property
    @abstractmethod
    def connected(self) -> bool: ...

    @property
    def blocked(self) -> bool:
        """Whether the broker holds back every client's publishes for now, as under a RabbitMQ alarm."""
        return False

    @abstractmethod
    async def close(self) -> None:
        """Returns within seconds even if the broker is down. `connect` may be called again."""

    @abstractmethod
    async def subscribe(self, source: Source, sink: Sink) -> Subscription:
        """Create or check the side destinations, and start reading. Sources may be added at any time."""

    @abstractmethod
    async def publish(
        self, target: str, body: bytes | None, key: bytes | None, headers: Sequence[tuple[str, bytes]]
    ) -> None:
        """Returns once the broker has confirmed. Calls keep the order in which they began."""

    async def sources(self) -> list[str]:
        """The sources that exist, for patterns to match. Never any group's side destinations."""
        raise ConfigError(f"{type(self).__name__} cannot list its sources, so name them instead of a pattern")

    @abstractmethod
    async def inspect(self, source: Source) -> list[Destination]:
        """The source and its side destinations as they stand. Creates nothing."""

    @abstractmethod
    async def count(self, source: Source) -> int:
        """How many messages `source.replay` would read from its start. Stores nothing."""

    @abstractmethod
    def parking(self, source: str) -> AbstractAsyncContextManager[Parking]: ...

    @abstractmethod
    async def broadcast(self, key: str, value: bytes | None, *, keep: bool) -> None:
        """Send to every listener in the group, this one included.

        With `keep`, the key's latest value also reaches those who listen later, until `None` erases it.
        """

    @abstractmethod
    def listen(self) -> AsyncIterator[tuple[str, bytes | None]]:
        """The kept values, then `("", None)`, then every broadcast. Lives through reconnections."""
