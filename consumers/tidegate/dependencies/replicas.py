"""What the other replicas that keep a dependency busy are doing with their limits.

One replica of eight that cuts its limit changes almost nothing, and would take the queue of the other
seven for the dependency's own latency. So they probe together, in numbered rounds: a replica that hears
of a new round cuts too, measures once all have cut, and lets go once all have measured. No clocks need
to agree.
"""

from statistics import fmean

_ROUNDS = 2**31
_HIGHEST_LIMIT = 1e6


class Replicas:
    def __init__(self) -> None:
        self.cut = 0.0
        """The last round for which this replica has cut its limit."""
        self.measured = 0.0
        """The last round that it has finished measuring."""
        self._peers: dict[str, list[float]] = {"cut": [], "measured": [], "limit": []}
        self._called = 0.0

    def __bool__(self) -> bool:
        return bool(self._peers["cut"])

    def hear(self, peers: list[dict[str, float]]) -> None:
        self._peers = {
            "cut": _numbers(peers, "cut", 0, _ROUNDS),
            "measured": _numbers(peers, "measured", 0, _ROUNDS),
            "limit": _numbers(peers, "limit", 1, _HIGHEST_LIMIT),
        }
        self._called = max(self._peers["cut"], default=0)

    @property
    def calling(self) -> bool:
        """Whether a round has begun that this replica has not joined."""
        return self._called > self.cut

    @property
    def mean_limit(self) -> float | None:
        return fmean(self._peers["limit"]) if self._peers["limit"] else None

    def join(self) -> None:
        """Joins the round that has begun, or begins one."""
        self.cut = self._called if self.calling else self.cut + 1

    def finish(self) -> None:
        """Lets the others go on from the present round."""
        self.measured = self.cut

    def all_have(self, step: str) -> bool:
        return min(self._peers[step], default=self.cut) >= self.cut


def _numbers(peers: list[dict[str, float]], name: str, lowest: float, highest: float) -> list[float]:
    values = (peer.get(name) for peer in peers if isinstance(peer, dict))
    return [value for value in values if isinstance(value, int | float) and lowest <= value <= highest]
