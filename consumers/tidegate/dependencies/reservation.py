"""Keeps a dependency's last permit and token for a route that others would always beat to them."""

from collections.abc import Sequence
from typing import NamedTuple

lazy from tidegate.dependencies.bulkhead import Bulkhead

# Calls a second from which a bucket has room for a second token, and for a timer that fires late.
_HOLDS_TWO = 40


class Reservation(NamedTuple):
    """Its questions are asked for a rival: its `rank`, and its `route` unless it is a `call()` block."""

    rank: int
    route: object
    needs_others: bool
    bulkheads: Sequence[Bulkhead]

    def keeps_permit(self, bulkhead: Bulkhead, now: float, rank: float, route: object) -> bool:
        if bulkhead.in_flight + 1 < bulkhead.limit or not self._beats(rank, route):
            return False
        # Its other dependency may stay full for long, so an only permit is kept every other second.
        return not (self.needs_others and bulkhead.limit == 1 and now % 2 < 1)

    def keeps_token(self, bulkhead: Bulkhead, now: float, rank: float, route: object) -> bool:
        if bulkhead.bucket is None or not self._beats(rank, route):
            return False
        # A slow bucket holds only one, and gains nothing while that is kept. So it is kept every other
        # second, and only if the route could start before the next was due.
        rate = bulkhead.bucket.rate
        others = (one.opens_within(now, 1 / rate) for one in self.bulkheads if one is not bulkhead)
        return rate >= _HOLDS_TWO or (now % 2 >= 1 and all(others))

    def _beats(self, rank: float, route: object) -> bool:
        return route is not self.route and (self.rank < rank or (self.rank == rank and route is not None))
