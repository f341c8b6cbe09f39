"""Keeps tenants whose calls hang from taking every permit. Their turns are charged only as calls end."""

from collections.abc import Iterable, Sequence

from tidegate.scheduling.job import Job

OLD = 1.0
"""Seconds after which a running call is watched."""
_LEAST_SILENCE = 2.0
_SILENCE = 5
"""Times the length of the tenant's last call, or of the handler's usual one."""
_SHARE = 0.5
"""Of a limit, which silent tenants may hold between them."""
_LONGEST_REST = 10.0
"""Seconds between a stuck tenant's probes. Short of that, a rest is half of its silence so far."""


class Stuck:
    def __init__(self) -> None:
        self.tenants: dict[bytes | None, float] = {}
        """When each may start its next probe."""
        self.silent_since: dict[bytes | None, float] = {}
        """For every tenant with an old call."""

    def review(self, old: Sequence[Job], limit: int, now: float) -> set[bytes | None]:
        """Takes a route's old jobs each tick. Returns the tenants that have just got stuck."""
        since = self.silent_since = {job.tenant: self.silent_since.get(job.tenant, now - OLD) for job in old}
        self.tenants = {name: due for name, due in self.tenants.items() if name in since}
        silent = [job.tenant for job in old if now - since[job.tenant] > _patience(job)]
        found = {*silent}.difference(self.tenants) if len(silent) > _SHARE * limit else set()
        for name in found:
            self.rest(name, now)
        return found

    def rest(self, name: bytes | None, now: float) -> None:
        self.tenants[name] = now + min((now - self.silent_since[name]) / 2, _LONGEST_REST)

    def succeeded(self, names: Iterable[bytes | None], now: float) -> None:
        for name in self.silent_since.keys() & names:
            self.silent_since[name] = now
            self.tenants.pop(name, None)


def _patience(job: Job) -> float:
    return max(_LEAST_SILENCE, _SILENCE * max(job.queue.cost, job.route.mean_time))
