"""What the other replicas that keep a dependency busy are doing with their limits.

One replica of eight that cuts its limit changes almost nothing, and would take the queue of the other
seven for the dependency's own latency. So they probe together, in numbered rounds: a replica that hears
of a new round cuts too, measures once all have cut, and lets go once all have measured. Each sees few of
the calls, so they pool what they measured, and vote on whether to cut further. No clocks need to agree.
"""

import math
from statistics import fmean

from tidegate.dependencies.baseline import NEAR
from tidegate.dependencies.window import Window

_ROUNDS = 2**31
_RANGES = {
    "cut": (0, _ROUNDS),
    "measured": (0, _ROUNDS),
    "limit": (1, 1e6),
    "vote": (-1, 1),
    "score": (-20, 20),
    "error": (1e-6, 20),
}
_CHANCE = 2.5
"""Standard errors between two replicas' latencies, beyond which they make different calls."""
_FADE = math.sqrt(2)
"""Growth of an old round's error with each new one, which halves its weight."""


class Replicas:
    def __init__(self) -> None:
        self.cut = 0.0
        """The last round for which this replica has cut its limit."""
        self.measured = 0.0
        """The last round that it has finished measuring."""
        self.joined = 0
        """How many rounds it has been in."""
        self.steps = 0
        """How often it has joined or finished one."""
        self._gap = (0.0, math.inf)
        """How much slower its calls have been than the others' in recent rounds, and the error of that."""
        self._found: dict[str, float] = {}
        self._peers: list[dict[str, float]] = []

    def __len__(self) -> int:
        return len(self._peers)

    def share(self) -> dict[str, float]:
        return {"cut": self.cut, "measured": self.measured} | self._found

    def hear(self, peers: list[dict[str, float]]) -> None:
        self._peers = [peer for peer in map(_sane, peers) if "cut" in peer]
        latest = max((peer["cut"] for peer in self._peers), default=0)
        running = any(peer["cut"] == latest != peer.get("measured") for peer in self._peers)
        if self.joined and latest > self.cut == self.measured and not running:
            # It missed that round, and would now measure the queue of those who have let go.
            # A newcomer does join, to take their result for its first baseline.
            self.cut, self.measured, self._found = latest, latest, {}

    @property
    def calling(self) -> bool:
        """Whether a round has begun that this replica has not joined."""
        return any(peer["cut"] > self.cut for peer in self._peers)

    @property
    def mean_limit(self) -> float | None:
        limits = [peer["limit"] for peer in self._peers if "limit" in peer]
        return fmean(limits) if limits else None

    def join(self) -> None:
        """Joins the round that has begun, or begins one."""
        self.cut = max(peer["cut"] for peer in self._peers) if self.calling else self.cut + 1
        self.joined += 1
        self.steps += 1

    def finish(self, window: Window | None = None, vote: int = 0) -> None:
        """Lets the others go on from the present round. `vote` is 1 to cut further, and -1 to stop."""
        self.measured, self._found = self.cut, {"vote": vote}
        self.steps += 1
        if window and math.isfinite(window.error):
            self._found |= {"score": window.score, "error": window.error}

    def all_have(self, step: str) -> bool:
        return all(peer.get(step, self.cut) >= self.cut for peer in self._peers)

    def go_deeper(self, window: Window) -> bool:
        """The others cannot outvote a queue in front of calls that are unlike theirs."""
        # A first round's vote is a precaution, and shows no queue.
        if self.joined > 1 and self._found.get("vote", 0) > 0 and window.pooled is None:
            return True
        return sum(peer.get("vote", 0) for peer in [self._found, *self._finished()]) > 0

    def pool(self, window: Window) -> None:
        """Sharpens the round's window with the others' calls, unless those are of another kind."""
        others = [
            (peer["score"], peer["error"]) for peer in self._finished() if {"score", "error"} <= {*peer}
        ]
        if others and math.isfinite(window.error):
            score, error = _pooled(others)
            gap = window.score - score, math.hypot(error, window.error)
            # At a low limit, one round has too few calls to tell a replica that is half as slow again.
            self._gap = _pooled([gap, (self._gap[0], self._gap[1] * _FADE)])
            if all(abs(size) < max(_CHANCE * doubt, NEAR) for size, doubt in (gap, self._gap)):
                window.pooled = _pooled([(score, error), (window.score, window.error)])

    def _finished(self) -> list[dict[str, float]]:
        return [peer for peer in self._peers if peer.get("measured") == self.cut]


def _pooled(estimates: list[tuple[float, float]]) -> tuple[float, float]:
    weights = [error**-2 for _, error in estimates]
    return fmean([score for score, _ in estimates], weights), sum(weights) ** -0.5


def _sane(peer: object) -> dict[str, float]:
    return {
        name: value
        for name, (lowest, highest) in _RANGES.items()
        if isinstance(peer, dict)
        and isinstance(value := peer.get(name), int | float)
        and lowest <= value <= highest
    }
