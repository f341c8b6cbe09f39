"""The stored form of a partition's state, which goes with its committed offset.

    tidegate:1:<base64 of a snapshot>         while that fits in a commit's metadata
    tidegate:1@<offset>:<slot>:<CRC-32>       else: the snapshot is that record of the state topic

A snapshot is zlib around a JSON line and two bitmaps. Anything else counts as no state, so reading starts
at the committed offset: duplicates, never loss.
"""

import base64
import json
import re
import zlib
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, NonNegativeInt
from pyroaring import BitMap64

from tidegate.history import History
from tidegate_kafka.histories import Histories

_INLINE = "tidegate:1:"
_POINTER = re.compile(r"tidegate:1@(\d{1,18}):([01]):([0-9a-f]{8})")
# Far above any snapshot that reading stops for, and far below what would hurt the process.
_MOST_UNPACKED_BYTES = 64 << 20


class State(NamedTuple):
    topic_id: str
    frontier: int
    """Every offset below it is finished, except those in `unfinished`. None from it on is."""
    unfinished: BitMap64
    histories: Histories
    in_use: bool
    """An owner that hands over cleanly clears this, so whoever finds it set knows of a death."""
    front: BitMap64
    """Where the owner was working, if that was past messages which it had set aside."""

    @property
    def offset(self) -> int:
        """The offset to commit."""
        return self.unfinished.min() if self.unfinished else self.frontier


class Pointer(NamedTuple):
    offset: int
    slot: int
    """Snapshots take turns between two keys, so that compaction spares the committed one."""
    checksum: int

    def __str__(self) -> str:
        return f"tidegate:1@{self.offset}:{self.slot}:{self.checksum:08x}"


class _Head(BaseModel):
    model_config = ConfigDict(strict=True)

    topic: str
    frontier: NonNegativeInt
    in_use: bool
    split: NonNegativeInt
    histories: list[tuple[NonNegativeInt, list[float]]]


def pack(state: State) -> bytes:
    unfinished = pack_offsets(state.unfinished)
    head = {
        "topic": state.topic_id,
        "frontier": state.frontier,
        "in_use": state.in_use,
        "split": len(unfinished),
    }
    fields = json.dumps(head, separators=(",", ":")).encode().removesuffix(b"}")
    line = b'%b,"histories":%b}' % (fields, state.histories.to_json())
    return zlib.compress(b"%b\n%b%b" % (line, unfinished, pack_offsets(state.front)), 1)


def unpack(snapshot: bytes, committed: int) -> State | None:
    """`None` unless this is a sound snapshot that was made for that committed offset."""
    try:
        unpacker = zlib.decompressobj()
        line, _, bitmaps = unpacker.decompress(snapshot, _MOST_UNPACKED_BYTES).partition(b"\n")
        if not unpacker.eof:
            return None
        head = _Head.model_validate_json(line)
        unfinished, front = unpack_offsets(bitmaps[: head.split]), unpack_offsets(bitmaps[head.split :])
    except zlib.error, ValueError:
        return None
    histories = Histories((offset, History.from_row(row)) for offset, row in head.histories)
    state = State(head.topic, head.frontier, unfinished, histories, head.in_use, front)
    if state.offset != committed or (unfinished and unfinished.max() >= state.frontier):
        return None
    return state


def inline(snapshot: bytes) -> str:
    return _INLINE + base64.b64encode(snapshot).decode()


def parse(metadata: str | None) -> bytes | Pointer | None:
    """The snapshot in a commit's metadata, or where to find it."""
    if found := _POINTER.fullmatch(metadata or ""):
        return Pointer(int(found[1]), int(found[2]), int(found[3], 16))
    if not metadata or not metadata.startswith(_INLINE):
        return None
    try:
        return base64.b64decode(metadata.removeprefix(_INLINE), validate=True)
    except ValueError:
        return None


def pack_offsets(offsets: BitMap64) -> bytes:
    offsets.run_optimize()
    return offsets.serialize() if offsets else b""


def unpack_offsets(data: bytes) -> BitMap64:
    return BitMap64.deserialize(data) if data else BitMap64()
