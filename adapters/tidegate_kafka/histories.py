"""The histories in one partition's state. No I/O."""

from collections.abc import Iterable, Iterator, Mapping

from pydantic_core import to_json
from pyroaring import BitMap64

from tidegate.history import History


class Histories(Mapping[int, History]):
    """By offset. Every commit stores them all, so each is encoded once, when it is added."""

    def __init__(self, histories: Iterable[tuple[int, History]] = ()) -> None:
        self._histories: dict[int, History] = {}
        self._rows: dict[int, bytes] = {}
        for offset, history in histories:
            self.add(offset, history)

    def __getitem__(self, offset: int) -> History:
        return self._histories[offset]

    def __contains__(self, offset: object) -> bool:
        return offset in self._histories

    def __iter__(self) -> Iterator[int]:
        return iter(self._histories)

    def __len__(self) -> int:
        return len(self._histories)

    def add(self, offset: int, history: History) -> None:
        self._rows[offset] = to_json((offset, history.to_row()))
        self._histories[offset] = history

    def keep_only(self, offsets: BitMap64) -> None:
        for offset in BitMap64(list(self._histories)) - offsets:
            del self._histories[offset], self._rows[offset]

    def to_json(self) -> bytes:
        return b"[%b]" % b",".join(self._rows.values())
