"""pika's connection, with a short cut for the frames that carry messages.

pika decodes all of each message's properties, which costs more than the rest of Tidegate together. It also
discards a message whose headers nest too deeply, and cannot encode again all that it decodes. So these frames
are taken out of the stream before pika sees them, and their properties stay encoded. This is the only
module that touches pika's private names.
"""

import asyncio
import contextlib
import math
import struct
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from pika import spec
from pika.adapters.asyncio_connection import AsyncioConnection, _AsyncioIOServicesAdapter
from pika.channel import Channel
from pika.connection import Parameters

from tidegate_rabbitmq.message import RabbitMessage

TAG_LENGTH = 8
"""Of every consumer tag, so that a delivery's fields are at fixed places."""

_FRAME = struct.Struct(">BHI")
_DELIVERY = struct.Struct(f">{4 + 1 + TAG_LENGTH}xQ?")
_CONTENT = struct.Struct(">4xQ")
_CONTENT_FRAME = struct.Struct(">BHIHxxQ")
_ACK_FRAME = struct.Struct(">BHIIQ?B")
_DELIVER, _RETURN, _PUBLISH, _GET_OK = (
    method.INDEX.to_bytes(4)
    for method in (spec.Basic.Deliver, spec.Basic.Return, spec.Basic.Publish, spec.Basic.GetOk)
)
_METHOD, _HEADER, _BODY = spec.FRAME_METHOD, spec.FRAME_HEADER, spec.FRAME_BODY
_END = bytes([spec.FRAME_END])
_OVERHEAD = spec.FRAME_HEADER_SIZE + spec.FRAME_END_SIZE
_LOOKS_PER_TIMEOUT = 20


class _Services(_AsyncioIOServicesAdapter):
    def create_streaming_connection(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().create_streaming_connection(*arguments, **options)
        except ValueError as error:
            if not isinstance(error.__context__, OSError):
                raise
            # The socket was reset just after it connected. pika would log this, and wait out its timeout.
            return options["on_done"](error.__context__)


class Wire(AsyncioConnection):
    def __init__(
        self, parameters: Parameters, opened: Callable[..., None], closed: Callable[..., None]
    ) -> None:
        self.receivers: dict[int, Callable[[list[RabbitMessage]], None]] = {}
        """For each channel, what takes the deliveries, or the returns, of one read."""
        self.asked: list[str] = []
        """The queue of each request that has no answer yet."""
        self.heard_up_to = -math.inf
        """When the latest answered ping was sent. What the broker sent before that has arrived."""
        self.blocked = False
        """Whether an alarm keeps the broker from reading it."""
        self.confirms = 0
        """How many have come, on any channel."""
        self._bytes_published = 0
        self._unread = bytearray()
        self._needed = 0
        self._partial: dict[int, RabbitMessage] = {}
        self._sizes: dict[int, int] = {}
        self._pieces: dict[int, list[bytes]] = {}
        super().__init__(parameters, opened, opened, closed, _Services())
        self.add_on_connection_blocked_callback(lambda *_: setattr(self, "blocked", True))
        self.add_on_connection_unblocked_callback(lambda *_: setattr(self, "blocked", False))

    @property
    def max_properties(self) -> int:
        return self.params.frame_max - _OVERHEAD - _CONTENT.size

    @property
    def bytes_taken(self) -> int:
        """About how much of what was published the operating system has taken."""
        return self._bytes_published - (self._transport.get_write_buffer_size() if self._transport else 0)

    def holds_up(self, sent_by: float) -> bool:
        """Whether what the broker had sent by then may be behind messages that are still arriving."""
        return bool(self.is_open and (self._unread or self._partial)) and self.heard_up_to < sent_by

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """Its clock stops while what is awaited may be behind a whole prefetch, as on a narrow link.

        It also stops while the loop stands still, when nothing is sent or read.
        """
        loop, step = asyncio.get_running_loop(), seconds / _LOOKS_PER_TIMEOUT
        deadline, due = loop.time() + seconds, time.monotonic() + seconds
        timer: asyncio.TimerHandle

        def look(since: float) -> None:
            nonlocal timer, deadline, due
            now = loop.time()
            late = max(now - since - step, 0)
            due += late
            deadline += now - since if self.holds_up(due) else late
            if not limit.expired():
                limit.reschedule(now if self.heard_up_to >= due else deadline)
            timer = loop.call_later(step, look, now)

        async with asyncio.timeout_at(deadline) as limit:
            timer = loop.call_later(step, look, loop.time())
            try:
                yield
            finally:
                timer.cancel()

    def publish(self, number: int, route: bytes, messages: Iterable[tuple[bytes, bytes]]) -> None:
        """Send encoded properties and bodies, as mandatory."""
        method = _PUBLISH + b"\0\0" + route + b"\x01"
        method = _FRAME.pack(_METHOD, number, len(method)) + method + _END
        limit = self.params.frame_max - _OVERHEAD
        frames: list[bytes] = []
        for properties, body in messages:
            size = _CONTENT.size + len(properties)
            frames += (method, _CONTENT_FRAME.pack(_HEADER, number, size, spec.Basic.INDEX, len(body)))
            frames += (properties, _END)
            for start in range(0, len(body), limit):
                piece = body[start : start + limit]
                frames += (_FRAME.pack(_BODY, number, len(piece)), piece, _END)
            # pika copies what is left of a buffer after each partial send, so keep them small.
            if len(frames) > 512 or len(body) > 4096:
                self._emit(frames)
        if frames:
            self._emit(frames)

    def ack(self, number: int, up_to: int, singles: Iterable[int]) -> None:
        index, size = spec.Basic.Ack.INDEX, _ACK_FRAME.size - _OVERHEAD
        frames = [_ACK_FRAME.pack(_METHOD, number, size, index, up_to, True, spec.FRAME_END)] if up_to else []
        frames += [
            _ACK_FRAME.pack(_METHOD, number, size, index, tag, False, spec.FRAME_END) for tag in singles
        ]
        self._adapter_emit_data(b"".join(frames))

    def get(self, number: int, queue: str) -> None:
        """Ask for one message. It reaches the channel's receiver without a tag or a route."""
        self._send_method(number, spec.Basic.Get(queue=queue))

    def close_channel(self, channel: Channel) -> None:
        """Close it without first cancelling its consumer, which would reorder a quorum queue."""
        channel._consumers.clear()
        channel.close()

    def abort(self, error: Exception) -> None:
        if self._transport is not None or not (self.is_closed or self._opened):
            self._terminate_stream(error)

    def _adapter_connect_stream(self) -> None:
        """If a socket cannot be made, as with no descriptor left, pika would wait for it for ever."""
        super()._adapter_connect_stream()
        workflow: Any = self._connection_workflow
        try_next = workflow._try_next_resolved_address

        def try_next_or_fail() -> None:
            try:
                try_next()
            except OSError as error:
                workflow._on_connector_done(error)

        workflow._try_next_resolved_address = try_next_or_fail

    def _emit(self, frames: list[bytes]) -> None:
        self._adapter_emit_data(data := b"".join(frames))
        self._bytes_published += len(data)
        frames.clear()

    def _on_data_available(self, data_in: bytes) -> None:
        if not self._opened:
            super()._on_data_available(data_in)
            return
        self.bytes_received += len(data_in)
        if self._unread:
            self._unread += data_in
            if len(self._unread) < self._needed:
                return
            data_in = bytes(self._unread)
        self._unread = bytearray(data_in[self._split(data_in) :])

    def _split(self, data: bytes) -> int:
        """Handle the whole frames, and return where they end."""
        partial, sizes = self._partial, self._sizes
        batch: list[RabbitMessage] = []
        batch_number = at = self._needed = 0
        size = len(data)
        while at + _OVERHEAD <= size:
            kind, number, length = _FRAME.unpack_from(data, at)
            start = at + 7
            end = start + length
            if end >= size:
                self._needed = length + _OVERHEAD
                break
            at = end + 1
            if kind == _BODY:
                body = data[start:end]
                if length < sizes[number] or number in self._pieces:
                    self._pieces.setdefault(number, []).append(body)
                    sizes[number] -= length
                    if sizes[number]:
                        continue
                    body = b"".join(self._pieces.pop(number))
                message = partial.pop(number)
                message.body = body
            elif kind == _HEADER:
                partial[number].encoded = data[start + 12 : end]
                sizes[number] = length = _CONTENT.unpack_from(data, start)[0]
                if length:
                    continue
                message = partial.pop(number)
            elif data[start : start + 4] == _DELIVER:
                tag, redelivered = _DELIVERY.unpack_from(data, start)
                partial[number] = RabbitMessage(tag, redelivered, data[start + _DELIVERY.size : end])
                continue
            elif data[start : start + 4] == _RETURN:
                partial[number] = RabbitMessage(0, False, data[start + 7 + data[start + 6] : end])
                continue
            elif data[start : start + 4] == _GET_OK:
                partial[number] = RabbitMessage(0, False, b"")
                continue
            else:
                batch = self._hand_over(batch_number, batch)
                super()._on_data_available(data[start - 7 : at])
                continue
            if number != batch_number:
                batch, batch_number = self._hand_over(batch_number, batch), number
            batch.append(message)
        self._hand_over(batch_number, batch)
        return at

    def _hand_over(self, number: int, batch: list[RabbitMessage]) -> list[RabbitMessage]:
        if batch and (receiver := self.receivers.get(number)):
            receiver(batch)
        return []
