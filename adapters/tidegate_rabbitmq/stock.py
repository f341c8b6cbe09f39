"""The messages of one feed that have arrived, and that the sink does not have."""

from collections import deque
from collections.abc import Container, Iterable

from tidegate_rabbitmq.message import RabbitMessage


class Stock:
    """Others read the attributes, and change them only through the methods."""

    def __init__(self) -> None:
        self.screening: list[RabbitMessage] = []
        """Those whose history is being looked up."""
        self.waiting: deque[RabbitMessage] = deque()
        """Those that are ready for the sink."""
        self.shelved = 0
        """How many are kept elsewhere, and take none of the sink's room."""

    @property
    def pending(self) -> int:
        return len(self.screening) + len(self.waiting)

    def screen(self, messages: Iterable[RabbitMessage]) -> None:
        self.screening += messages

    def screened(self, count: int) -> None:
        del self.screening[:count]

    def add(self, messages: Iterable[RabbitMessage]) -> None:
        self.waiting.extend(messages)

    def pop(self) -> RabbitMessage:
        return self.waiting.popleft()

    def take(self, count: int, room: int) -> list[RabbitMessage]:
        return take(self.waiting, count, room)

    def shelve(self, count: int = 1) -> None:
        self.shelved += count

    def shelve_waiting(self, these: Container[RabbitMessage]) -> None:
        rest = deque(message for message in self.waiting if message not in these)
        self.shelved += len(self.waiting) - len(rest)
        self.waiting = rest

    def unshelve(self) -> None:
        self.shelved -= 1

    def clear(self) -> None:
        self.screening.clear()
        self.waiting.clear()


def take(waiting: deque[RabbitMessage], count: int, room: int) -> list[RabbitMessage]:
    """Up to `count` from the front. The last may overshoot `room` bytes."""
    batch = []
    for _ in range(min(count, len(waiting))):
        if room <= 0:
            break
        batch.append(message := waiting.popleft())
        room -= message.size
    return batch
