"""Keeps permits free for callers that hold one and need another, where they could otherwise hold them all.

That takes a cycle: blocks that wait for other tasks' blocks of the same dependency, or dependencies that
are nested in opposite orders. A block cannot lend its permit there, since it may be making a call itself.
"""

from collections import Counter
from collections.abc import Callable, Sequence

lazy from tidegate.dependencies.bulkhead import Bulkhead

_MEMORY = 10.0
"""Seconds. Remembering costs a permit, and a block may never have waited for the task that it started."""
_MEMORY_AFTER_STALL = 600.0
"""Learning again may cost another stall of a few seconds."""


class Nesting:
    """A caller's *depth* is 0 outside cycles, and else 1 plus the permits it holds of this dependency."""

    def __init__(self, bulkhead: Bulkhead) -> None:
        self.kept = 0
        """The most permits of this dependency that a caller of it held. As many are kept free."""
        self.partners: list[Bulkhead] = []
        """The others that are on a cycle with it."""
        self.feeds: set[Bulkhead] = set()
        """For a handler's private dependency: those with partners that the handler makes nested calls to."""
        self._bulkhead = bulkhead
        self._seen: dict[tuple[Bulkhead, int], float] = {}
        """When a caller last came with so many permits of a dependency."""
        self._memory = _MEMORY

    @property
    def linked(self) -> bool:
        return bool(self.partners or self.feeds)

    def learn(self, held: Sequence[Bulkhead], now: float) -> bool:
        """Note the permits that a caller holds. Returns whether that is news."""
        known = len(self._seen)
        self._seen |= dict.fromkeys(Counter(held).items(), now)
        if news := len(self._seen) > known:
            for bulkhead in self._outer():
                bulkhead.nesting.review(now)
                bulkhead.heed_nesting()
        return news

    def stalled(self) -> None:
        """A caller on a cycle gave up its wait."""
        for bulkhead in self._outer():
            bulkhead.nesting._memory = _MEMORY_AFTER_STALL

    def review(self, now: float) -> None:
        if self.feeds:
            self.feeds = {one for one in self.feeds if one.nesting.partners}
        if self._seen:
            this = self._bulkhead
            self._seen = {permits: at for permits, at in self._seen.items() if now - at < self._memory}
            if not self._seen:
                self._memory = _MEMORY
            self.kept = max((count for one, count in self._seen if one is this), default=0)
            self.partners = [one for one in self._outer() if one is not this and this in one.nesting._outer()]

    def depth(self, held: Sequence[Bulkhead]) -> int:
        own = held.count(self._bulkhead)
        return 1 + own if own or any(one in held for one in self.partners) else 0

    def room(self, depth: int = 0) -> int:
        """How many permits may be out once a caller of this depth has its own."""
        ceiling = self._bulkhead.ceiling
        return max(1, min(ceiling, ceiling - self.kept + max(0, depth - 1)))

    def holds_back(self) -> bool:
        """Whether a caller of depth 0 must wait for other dependencies, though this one has room."""
        this = self._bulkhead
        # Nested calls go over the limit, and a steady stream of them would keep other handlers out.
        if any(one.in_flight > one.limit for one in self.feeds):
            return True
        if not self.partners or this.in_flight + 1 < self.room():
            return False
        # The last permit stays free if every other dependency on some cycle is full.
        full = self._outer(lambda one: one is not this and one.in_flight >= one.nesting.room())
        return any(outer is this for one in full for outer, _ in one.nesting._seen)

    def _outer(self, counts: Callable[[Bulkhead], bool] = lambda _: True) -> list[Bulkhead]:
        """The dependencies whose permits wait for this one, directly or through others that count."""
        found: list[Bulkhead] = []
        unvisited = [self]
        while unvisited:
            for one, _ in unvisited.pop()._seen:
                if one not in found and counts(one):
                    found.append(one)
                    unvisited.append(one.nesting)
        return found
