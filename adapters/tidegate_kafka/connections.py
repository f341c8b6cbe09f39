"""Connections to the brokers, opened when they are first needed."""

import asyncio
import logging
import os
import socket
import ssl
import struct
import sys
from collections import defaultdict
from typing import Any

from aiokafka import errors
from aiokafka.conn import create_conn
from aiokafka.protocol.produce import ProduceRequest

from tidegate_kafka.options import Address, Options
from tidegate_kafka.protocol import NETWORK, TIMED_OUT, KafkaError

Channel = str
"""A broker answers a connection's requests in turn, so those that must not wait for each other go apart."""

# Each request has its own timeout, so aiokafka's must never come first.
_NEVER_MS = 1 << 31
_UNSUPPORTED_VERSION = 35
_AUTHENTICATION_FAILED = 58
# A frozen broker's kernel still takes a connection, in one round trip.
_KNOCK_TIMEOUT = 0.5
_LOOKS_PER_TIMEOUT = 10
# `tcpi_bytes_acked` and `tcpi_bytes_received` of Linux's `tcp_info`.
_TCP_BYTES = struct.Struct("=120xQQ")


class UnansweredError(KafkaError):
    """A request that timed out, or whose connection failed."""

    def __init__(self, code: int, address: Address, cause: str) -> None:
        super().__init__(code, _where(address), cause)
        self.address = address
        self.cause = cause


class Connections:
    def __init__(self, options: Options) -> None:
        self._timeout = options.request_timeout
        self._arguments = options.for_connection()
        self._open: dict[tuple[Address, Channel], Any] = {}
        self._opening: dict[tuple[Address, Channel], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._reached: set[Address] = set()
        self._closed = False
        # At DEBUG, aiokafka logs whole requests: payloads, and the password of SASL/PLAIN.
        if not (logger := logging.getLogger("aiokafka.conn")).level:
            logger.setLevel(logging.WARNING)

    async def send(
        self, address: Address, channel: Channel, request: Any, timeout: float | None = None
    ) -> Any:
        if self._closed:
            raise KafkaError(0, "Kafka", "the connection is closed")
        key, timeout = (address, channel), timeout or self._timeout
        where = _where(address)
        try:
            async with asyncio.timeout(timeout) as limit:
                connection = self._open.get(key)
                if connection is not None and connection.connected():
                    try:
                        return await _exchange(connection, request, limit, timeout)
                    # A broker ends a SASL session that has expired by closing it at the next request.
                    except errors.KafkaConnectionError:
                        # If we closed it, as for another's timeout, the caller must look for a live broker.
                        if self._open.get(key) is not connection:
                            raise
                return await _exchange(await self._connect(key), request, limit, timeout)
        except TimeoutError:
            if stuck := self._open.pop(key, None):
                stuck.close()
            raise UnansweredError(TIMED_OUT, address, f"no answer in {round(timeout, 1):g} s") from None
        except NotImplementedError, errors.IncompatibleBrokerVersion:
            raise KafkaError(_UNSUPPORTED_VERSION, where, "Tidegate needs Kafka 2.8 or newer") from None
        except errors.SaslAuthenticationFailed:
            cause = f"{self._arguments['sasl_mechanism']} authentication failed. Check the user and password"
            raise KafkaError(_AUTHENTICATION_FAILED, where, cause) from None
        # uvloop raises RuntimeError for a write to a connection that has only just closed.
        except (OSError, RuntimeError, errors.KafkaError) as error:
            raise UnansweredError(NETWORK, address, self._explain(error)) from None
        # Such as a token provider's own. Its text may hold a secret.
        except Exception as error:
            raise KafkaError(NETWORK, where, f"the client raised {type(error).__name__}") from None

    async def is_interruption(self, error: KafkaError) -> bool:
        """Whether a broker has stalled or gone away. A refusal or a wrong address is not worth a wait."""
        if not isinstance(error, UnansweredError):
            return error.code == TIMED_OUT
        return error.address in self._reached or (error.code == TIMED_OUT and await _listens(error.address))

    def release(self, channel: Channel) -> None:
        for key in [key for key in self._open if key[1] == channel]:
            self._open.pop(key).close()
            self._opening.pop(key, None)

    def close(self) -> None:
        self._closed = True
        for connection in self._open.values():
            connection.close()
        self._open.clear()

    async def _connect(self, key: tuple[Address, Channel]) -> Any:
        async with self._opening[key]:
            if (connection := self._open.get(key)) is not None:
                if connection.connected():
                    return connection
                connection.close()
            connection = await create_conn(*key[0], request_timeout_ms=_NEVER_MS, **self._arguments)
            if self._closed:
                connection.close()
            self._open[key] = connection
            self._reached.add(key[0])
            return connection

    def _explain(self, error: Exception) -> str:
        if isinstance(error, ssl.SSLCertVerificationError):
            return f"its certificate is not trusted ({error.verify_message})"
        if isinstance(error, errors.UnsupportedSaslMechanismError | errors.IllegalSaslStateError):
            return f"this listener does not offer {self._arguments['sasl_mechanism']}"
        if isinstance(error, ssl.SSLError):
            return f"TLS failed ({error.reason})"
        if isinstance(error, OSError) and error.errno:
            return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
        if type(error) is OSError:
            return "no address of that host takes connections"
        return f"the connection was closed (security_protocol is {self._arguments['security_protocol']})"


async def _exchange(connection: Any, request: Any, limit: asyncio.Timeout, timeout: float) -> Any:
    """The timeout starts again while bytes move, or a narrow link would repeat one request for ever."""
    loop, step = asyncio.get_running_loop(), timeout / _LOOKS_PER_TIMEOUT
    timer: asyncio.TimerHandle

    def look(before: int | None) -> None:
        nonlocal timer
        # A frozen broker's kernel takes each new request. Only a write is sure to have none behind it.
        moved = _bytes_moved(connection, sent_too=isinstance(request, ProduceRequest))
        if before is not None and moved > before and not limit.expired():
            limit.reschedule(loop.time() + timeout)
        timer = loop.call_later(step, look, moved)

    timer = loop.call_later(step, look, None)
    try:
        return await connection.send(request)
    finally:
        timer.cancel()


def _bytes_moved(connection: Any, *, sent_too: bool) -> int:
    """By the kernel's count, which no buffer or TLS hides. 0 where there is none."""
    if sys.platform != "linux":
        return 0
    try:
        info = connection._writer.get_extra_info("socket").getsockopt(
            socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES.size
        )
        sent, received = _TCP_BYTES.unpack(info)
    # A transport that has only just closed has no socket, or under uvloop one with no descriptor.
    except AttributeError, OSError, ValueError, struct.error:
        return 0
    return int(received + (sent if sent_too else 0))


def _where(address: Address) -> str:
    return f"Kafka at {address[0]}:{address[1]}"


async def _listens(address: Address) -> bool:
    try:
        async with asyncio.timeout(_KNOCK_TIMEOUT):
            _, writer = await asyncio.open_connection(*address)
    except OSError:
        return False
    writer.close()
    return True
