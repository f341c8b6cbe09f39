"""What happened, in one file that every process appends to.

Each event is one `write`, so the file gives a total order and a killed worker takes nothing with it.
"""

import os
import struct
import time
from enum import IntEnum
from typing import NamedTuple

_LAYOUT = struct.Struct("<BIIId")


class Kind(IntEnum):
    # Written by the handler
    STARTED = 0
    FINISHED = 1
    FAILED = 2
    """By its own script."""
    MET_OUTAGE = 3
    DEFERRED = 4
    REJECTED = 5
    CANCELLED = 6

    # Written about a worker
    DISTURBED = 7
    """From here to CALM it may be dead or evicted."""
    CALM = 8
    FROZEN = 9


class Event(NamedTuple):
    kind: int
    pid: int
    serial: int
    attempt: int
    time: float
    """`time.monotonic`, which all processes share."""


class Ledger:
    def __init__(self, folder):
        self._path = folder / "ledger"
        self._file = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._read = 0

    def write(self, kind, pid, serial=0, attempt=0):
        os.write(self._file, _LAYOUT.pack(kind, pid, serial, attempt, time.monotonic()))

    def news(self):
        """The events since the last call."""
        size = os.fstat(self._file).st_size - self._read
        data = os.pread(self._file, size - size % _LAYOUT.size, self._read)
        self._read += len(data)
        return map(Event._make, _LAYOUT.iter_unpack(data))

    def events(self, kind=None, serial=None):
        data = self._path.read_bytes()
        events = map(Event._make, _LAYOUT.iter_unpack(data[: len(data) - len(data) % _LAYOUT.size]))
        return [each for each in events if kind in (None, each.kind) and serial in (None, each.serial)]

    def close(self):
        os.close(self._file)
