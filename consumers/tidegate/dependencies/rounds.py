"""Numbered rounds, in which replicas change their limits together. No clocks need to agree.

A replica that hears of a new round changes its limit too, measures once all have, and lets go once all have
measured.
"""

PATIENCE = 3.0
"""Seconds to wait for other replicas: an answer takes two ticks, and one that is lost a heartbeat."""

type Report = dict[str, float]


class Rounds:
    def __init__(self) -> None:
        self.cut = 0.0
        """The last round for which this replica has changed its limit."""
        self.measured = 0.0
        """The last round that it has finished measuring."""
        self.found: Report = {}
        self.joined = 0
        """How many rounds it has been in, or has taken the result of."""
        self.steps = 0
        """How often it has joined or finished one."""
        self._peers: list[Report] = []

    def share(self) -> Report:
        return {"cut": self.cut, "measured": self.measured} | self.found

    def hear(self, peers: list[Report]) -> None:
        self._peers = [peer for peer in peers if "cut" in peer]
        latest = self._latest
        if self.joined and latest > self.cut == self.measured and not self.running:
            # It missed that round, and would now measure the queue of those who have let go.
            # A newcomer with no baseline does join, to take their result for its first.
            self.cut, self.measured, self.found = latest, latest, {}

    def catch_up(self) -> None:
        """For a newcomer that has what the rounds so far have found."""
        self.joined = max(self.joined, 1)
        self.hear(self._peers)

    @property
    def calling(self) -> bool:
        """Whether a round has begun that this replica has not joined."""
        return any(peer["cut"] > self.cut for peer in self._peers)

    @property
    def running(self) -> bool:
        """Whether another replica has yet to finish the latest round."""
        latest = self._latest
        return any(peer["cut"] == latest != peer.get("measured") for peer in self._peers)

    @property
    def _latest(self) -> float:
        return max((peer["cut"] for peer in self._peers), default=0)

    def join(self) -> None:
        """Joins the round that has begun, or begins one."""
        self.cut = self._latest if self.calling else self.cut + 1
        self.joined += 1
        self.steps += 1

    def finish(self, found: Report | None = None) -> None:
        """Lets the others go on from the present round, unless it has done so already."""
        if self.measured < self.cut:
            self.measured, self.found = self.cut, found or {}
            self.steps += 1

    def all_have(self, step: str) -> bool:
        return all(peer.get(step, self.cut) >= self.cut for peer in self._peers)

    def others(self, *names: str) -> list[Report]:
        """The reports of this round that have these figures."""
        return [peer for peer in self._peers if peer.get("measured") == self.cut and {*names} <= peer.keys()]
