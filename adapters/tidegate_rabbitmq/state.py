"""A source's stored state: keys and values on a stream, where the last write wins."""

import asyncio
import itertools
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from tidegate.errors import BrokerError
from tidegate_rabbitmq.channel import ignore
from tidegate_rabbitmq.link import Link
from tidegate_rabbitmq.tail import Record, Tail, encode
from tidegate_rabbitmq.topology import STATE_BYTES

# The broker trims the stream, so what still matters is written again well before it would go.
_REWRITE_BYTES = STATE_BYTES // 4
# Ten workers' largest read-ahead. Beyond it the oldest keys go, which nobody claimed.
_MAX_KEYS = 100_000
_KEYS_PER_RECORD = 1000


class State:
    def __init__(self, link: Link, stream: str) -> None:
        self.values: dict[str, Any] = {}
        """As read, so of any type."""
        self.kept: set[str] = set()
        """The keys that this worker keeps from being trimmed."""
        self.on_change: Callable[[str], None] = ignore
        """Called with each key that another worker writes."""
        self.tail = Tail(link, stream, self._on_record)
        self._link, self._stream = link, stream
        self._writer = secrets.token_hex(8)
        self._serial = 0
        self._unechoed: dict[str, int] = {}
        self._changes: dict[str, Any] = {}
        self._writing: asyncio.Task[BrokerError | None] | None = None
        self._rewrite_at = _REWRITE_BYTES

    async def load(self) -> None:
        await self.tail.start("first")
        await self.tail.catch_up()

    def put(self, changes: Mapping[str, Any]) -> asyncio.Task[BrokerError | None]:
        """Set and keep these keys, or with `None` erase them. Calls made together share a record."""
        for key, value in changes.items():
            self._set(key, value)
            self._unechoed[key] = self._serial
            (self.kept.discard if value is None else self.kept.add)(key)
        self._changes.update(changes)
        if self._writing is None:
            self._writing = asyncio.create_task(self._write(), eager_start=False)
        return self._writing

    async def store(self, changes: Mapping[str, Any]) -> None:
        """Like `put`, and returns once the broker has confirmed."""
        if error := await asyncio.shield(self.put(changes)):
            raise error

    def refresh(self) -> None:
        if self.tail.bytes_read >= self._rewrite_at:
            kept = {key: self.values[key] for key in self.kept if key in self.values}
            self._rewrite_at = self.tail.bytes_read + _REWRITE_BYTES + len(encode(kept).body)
            if kept:
                self.put(kept)

    async def _write(self) -> BrokerError | None:
        changes, serial = self._changes, self._serial
        self._changes, self._writing, self._serial = {}, None, serial + 1
        records = [
            encode({"writer": self._writer, "serial": serial, "set": dict(some)})
            for some in itertools.batched(changes.items(), _KEYS_PER_RECORD, strict=False)
        ]
        try:
            if records:
                await self._link.send(self._stream, records)
        except BrokerError as error:
            self._echoed(changes, serial)
            return error
        return None

    def _on_record(self, record: Record) -> None:
        changes = record.get("set")
        if not isinstance(changes, dict):
            return
        if record.get("writer") == self._writer:
            self._echoed(changes, record.get("serial"))
            return
        for key, value in changes.items():
            # A write of ours that has not come round yet is later in the stream than this one.
            if key not in self._unechoed:
                self._set(key, value)
                self.on_change(key)
        if len(self.values) > _MAX_KEYS:
            for key in list(itertools.islice(self.values, _MAX_KEYS // 10)):
                if key not in self.kept:
                    del self.values[key]

    def _echoed(self, changes: Mapping[str, Any], serial: object) -> None:
        for key in changes:
            if self._unechoed.get(key) == serial:
                self._unechoed.pop(key, None)

    def _set(self, key: str, value: object) -> None:
        self.values.pop(key, None)
        if value is not None:
            self.values[key] = value
