"""Records on a stream: what every worker can read, without taking it from the others."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from tidegate.errors import BrokerError
from tidegate_rabbitmq.copies import Outgoing
from tidegate_rabbitmq.link import Link
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.properties import persistent

Record = dict[str, Any]

_FORMAT = 1
# Records for each round trip. A full state stream has about 40,000, and none is kept once it is read.
_PREFETCH = 8192
# What a record takes on the broker's disk beyond its body, with a chunk to itself, rounded up.
_RECORD_OVERHEAD = 200
# Under an alarm no marker can be written, and this much silence has to stand for the end of the stream.
_SILENCE = 1.0
_MAX_SILENCES = 30


def encode(record: Record) -> Outgoing:
    return Outgoing(persistent(), json.dumps({"format": _FORMAT, **record}, separators=(",", ":")).encode())


def decode(body: bytes) -> Record:
    """Empty if it is corrupt, foreign or newer."""
    try:
        record = json.loads(body)
    except ValueError, RecursionError:
        return {}
    return record if isinstance(record, dict) and record.get("format") == _FORMAT else {}


class Tail:
    def __init__(self, link: Link, stream: str, on_record: Callable[[Record], None]) -> None:
        self.channel = link.channel()
        self.bytes_read = 0
        self.offset = 0
        """Of the latest record."""
        self._link, self._stream, self._on_record = link, stream, on_record
        self._markers: dict[str, asyncio.Future[None]] = {}
        self.channel.receive(self._on_messages)

    async def start(self, offset: str | int) -> None:
        await self.channel.consume(self._stream, _PREFETCH, arguments={"x-stream-offset": offset})

    async def catch_up(self) -> None:
        """Return once all that was confirmed before this call has been read."""
        marker = secrets.token_hex(8)
        sent = self._link.send(self._stream, [encode({"marker": marker})])
        seen = self._markers[marker] = asyncio.get_running_loop().create_future()
        silences, due = 0, time.monotonic() + _MAX_SILENCES * _SILENCE
        try:
            while not seen.done():
                before = self.bytes_read
                waits = [seen] if sent.done() else [seen, sent]
                done, _ = await asyncio.wait(waits, timeout=_SILENCE, return_when=asyncio.FIRST_COMPLETED)
                if sent.done():
                    sent.result()
                if self.channel.error:
                    raise self.channel.error
                if not done and before == self.bytes_read:
                    if self._link.blocked:
                        return
                    silences += not self.channel.wire.holds_up(due)
                    if silences > _MAX_SILENCES:
                        raise BrokerError(f"The RabbitMQ stream {self._stream!r} does not deliver")
        finally:
            del self._markers[marker]
            if not sent.cancel():
                sent.exception()

    def _on_messages(self, messages: list[RabbitMessage]) -> None:
        self.channel.ack(messages[-1].tag)
        for message in messages:
            self.bytes_read += len(message.body) + _RECORD_OVERHEAD
            self.offset, record = message.stream_offset(), decode(message.body)
            if "marker" not in record:
                self._on_record(record)
            elif (seen := self._markers.get(str(record["marker"]))) and not seen.done():
                seen.set_result(None)
