"""A loopback TCP proxy that can cut, delay, narrow or black-hole its connections."""

import asyncio
import contextlib
import socket
from urllib.parse import urlsplit

from tests.brokers.ports import HOST

# Connections take turns on a narrow link, with this many seconds' worth each.
_TURN = 0.01
_NARROW_BUFFER = 1 << 15


class Proxy:
    """Stands in front of the broker at `url`, on the running loop. Connect to `proxy.url`.

    A Kafka broker tells its clients where to connect next, so the proxy puts its own address in the
    replies. That works for one node without TLS.
    """

    def __init__(self, url, rate=0):
        self._target = urlsplit(url)
        self._writers = set()
        self._tasks = set()
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._refusing = False
        self.delay = 0
        """Seconds that data takes, each way."""
        self.rate = rate
        """Bytes a second each way, shared by all connections, or 0 for no cap.

        Only a proxy that is made with one has buffers small enough to hold a sender back at once.
        """
        self._up, self._down = _Line(), _Line()
        self.trips = 0
        """The longest chain of round trips so far. With a `delay`, requests made together count as one."""

    async def __aenter__(self):
        listener = self._socket()
        listener.bind((HOST, 0))
        self._server = await asyncio.start_server(self._serve, sock=listener, limit=self._limit())
        self.port = self._server.sockets[0].getsockname()[1]
        user, at, _ = self._target.netloc.rpartition("@")
        self.url = self._target._replace(netloc=f"{user}{at}{HOST}:{self.port}").geturl()
        return self

    async def __aexit__(self, *error):
        self._server.close()
        self.refuse()
        self._flowing.set()
        await asyncio.gather(*self._tasks)
        await self._server.wait_closed()

    def cut(self):
        """Reset the open connections. New ones work."""
        for writer in self._writers:
            writer.transport.abort()

    def refuse(self):
        """Reset the open connections, and each new one, until `heal`."""
        self._refusing = True
        self.cut()

    def black_hole(self):
        """Keep connections open and accept new ones, but pass nothing on, not even a close, until `heal`."""
        self._flowing.clear()

    def heal(self):
        self._refusing = False
        self._flowing.set()

    async def _serve(self, client_reader, client_writer):
        task = asyncio.current_task()
        self._tasks.add(task)
        writers = {client_writer}
        try:
            with contextlib.suppress(OSError):
                reader, writer = await self._connect()
                writers.add(writer)
                self._writers |= writers
                if not self._refusing:
                    read_reply = self._read_kafka if self._target.scheme == "kafka" else _read
                    asked = 0

                    def on_request(trip):
                        nonlocal asked
                        asked = trip

                    await asyncio.gather(
                        self._pipe(
                            _read, client_reader, writer, self._up, lambda: self.trips + 1, on_request
                        ),
                        self._pipe(
                            read_reply, reader, client_writer, self._down, lambda: asked, self._on_reply
                        ),
                    )
        finally:
            for writer in writers:
                writer.close()
            self._writers -= writers
            self._tasks.discard(task)

    def _socket(self):
        made = socket.socket(proto=socket.IPPROTO_TCP)
        made.setblocking(False)
        if self.rate:
            # The other end sizes its own buffer by the segment, which on loopback is 64 KiB.
            made.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
            made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _NARROW_BUFFER)
        return made

    def _limit(self):
        return _NARROW_BUFFER // 2 if self.rate else 1 << 16

    async def _connect(self):
        made = self._socket()
        try:
            await asyncio.get_running_loop().sock_connect(made, (self._target.hostname, self._target.port))
        except BaseException:
            made.close()
            raise
        return await asyncio.open_connection(sock=made, limit=self._limit())

    def _on_reply(self, trip):
        self.trips = max(self.trips, trip)

    async def _pipe(self, read, reader, writer, line, trip_now, on_arrival):
        def write(data, trip):
            if not writer.is_closing():
                writer.write(data)
                on_arrival(trip)

        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            rest = b""
            while data := rest or await read(reader):
                size = int(self.rate * _TURN) or len(data)
                data, rest = data[:size], data[size:]
                if self.rate:
                    await line.take(len(data) / self.rate)
                await self._flowing.wait()
                if writer.is_closing():
                    break
                if self.delay:
                    asyncio.get_running_loop().call_later(self.delay, write, data, trip_now())
                else:
                    write(data, trip_now())
                await writer.drain()
        await self._flowing.wait()
        if self.delay:
            # A close must not overtake the data before it.
            await asyncio.sleep(self.delay)
        writer.close()

    async def _read_kafka(self, reader):
        size = await reader.readexactly(4)
        reply = await reader.readexactly(int.from_bytes(size))
        # A node is a host string and a 32-bit port. "localhost" is as long as "127.0.0.1", so sizes hold.
        theirs = self._target.hostname.encode() + self._target.port.to_bytes(4)
        return size + reply.replace(theirs, HOST.encode() + self.port.to_bytes(4))


class _Line:
    """One direction of a narrow link."""

    def __init__(self):
        self._free_at = 0.0

    async def take(self, seconds):
        now = asyncio.get_running_loop().time()
        # Makes up for a late wake-up.
        self._free_at = max(self._free_at, now - _TURN) + seconds
        await asyncio.sleep(self._free_at - now)


def _read(reader):
    return reader.read(1 << 16)
