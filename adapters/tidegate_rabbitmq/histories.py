"""What is known of messages that come a second time, stored by fingerprint."""

import contextlib
from asyncio import CancelledError, timeout
from collections.abc import Iterable

from tidegate.errors import BrokerError
from tidegate.history import MAX_TEXT_BYTES, SUSPECTED, History
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.state import State

_GIVEN_BACK = "given back"
_CLAIM_TIMEOUT = 5


def _key(message: RabbitMessage) -> str:
    return f"message {message.fingerprint()}"


def _excuse(messages: Iterable[RabbitMessage]) -> None:
    for message in messages:
        message.redelivered = False


class Histories:
    def __init__(self, state: State) -> None:
        self._state = state
        self._stored: dict[str, RabbitMessage] = {}

    async def remember(self, message: RabbitMessage, history: History) -> None:
        self._stored[_key(message)] = message
        message.history, message.redelivered = history, False
        row = [*history.to_row(), history.reason[:MAX_TEXT_BYTES], history.error[:MAX_TEXT_BYTES]]
        await self._state.store({_key(message): row})

    async def explain(self, messages: Iterable[RabbitMessage], *, can_write: bool) -> None:
        """Give each redelivery its stored history, and suspect it unless it was given back in good order."""
        state, given_back, suspects = self._state, [], []
        for message in messages:
            key = _key(message)
            stored = state.values.get(key)
            if isinstance(stored, list) and key not in self._stored:
                self._stored[key] = message
                state.kept.add(key)
                message.history, message.redelivered = History.from_row(stored), False
            elif stored == _GIVEN_BACK:
                given_back.append(message)
            else:
                suspects.append(message)
        # The excuse must be gone before the message starts, or it would also excuse a crash that it causes.
        if given_back and can_write:
            with contextlib.suppress(BrokerError, TimeoutError):
                try:
                    async with timeout(_CLAIM_TIMEOUT):
                        await state.store(dict.fromkeys(map(_key, given_back)))
                except CancelledError:
                    # The epoch is ending, so none will start, and `give_back` must excuse them again.
                    _excuse(given_back)
                    raise
                _excuse(given_back)
                given_back = []
        for message in suspects + given_back:
            history = message.history
            message.history = history._replace(deaths=max(history.deaths, 1)) if history else SUSPECTED

    async def give_back(self, messages: Iterable[RabbitMessage]) -> None:
        """Record that these come again through no fault of theirs."""
        self.sweep()
        keys = [_key(message) for message in messages if not message.redelivered]
        await self._state.store({key: _GIVEN_BACK for key in keys if key not in self._stored})

    def sweep(self) -> None:
        """Erase what is stored about messages that are no longer held."""
        gone = [key for key, message in self._stored.items() if message.tag not in message.feed.unacked]
        for key in gone:
            del self._stored[key]
        if gone:
            self._state.put(dict.fromkeys(gone))
