"""How much longer some kinds of call take than others, so that a shift among them is not taken for a queue.

Priorities and fair turns make the mix follow the limit: each added permit goes to whoever has a backlog. If
those calls are the slower ones, latency rises with the limit although the dependency has room.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from tidegate.dependencies.calls import Calls
from tidegate.dependencies.window import SLACK, thinned

type _Name = tuple[object, ...]
"""A handler and a tenant; a handler, for its other tenants; or nothing, for the other handlers."""

_SECONDS, _CALLS = 0.25, 12
"""The least in a round. Only calls that end together are compared, since they met the same queue."""
_STEADY, _WATCHFUL = 0.03, 0.15
"""Shares of a round's difference that are learnt: by a kind that counts apart, and by one that may yet."""
_APART, _ALIKE = math.log(1.5), math.log(1.2)
"""From its peers: where a kind begins to count apart, and where it stops."""
_CHANCE = 2.0
"""Over the root of its calls: what luck may add to that difference, where calls are very uneven."""
_FEW = 2
_MOST_KINDS = 1024
_ADRIFT = 50
"""Only differences between sizes mean anything, so all may wander together. Past this they begin anew."""


@dataclass(slots=True)
class _Kind:
    size: float = 0.0
    """The logarithm of its latency, less that of the dependency as a whole."""
    apart: bool = False
    rounds: int = 0
    calls: float = 0.0
    at: float = 0.0

    @property
    def gain(self) -> float:
        return max(1 / (self.rounds + 1), _STEADY if self.apart else _WATCHFUL)

    @property
    def trust(self) -> float:
        """A new kind is measured against the known ones, so that its arrival changes nothing."""
        return 1.001 - self.gain

    def learn(self, size: float, calls: int, now: float) -> None:
        self.size += self.gain * (size - self.size)
        self.rounds, self.calls, self.at = self.rounds + 1, (1 - _WATCHFUL) * self.calls + calls, now

    def compare(self, peers: _Kind) -> None:
        gap = abs(self.size - peers.size)
        if self.apart:
            self.apart = gap > _ALIKE
        elif self.calls > _FEW and gap > _APART + _CHANCE / math.sqrt(self.calls):
            self.apart, self.rounds = True, 1  # It may be only halfway to its new size.


class Mix:
    def __init__(self) -> None:
        self._rest = _Kind(apart=True)
        self._kinds: dict[_Name, _Kind] = {}
        self._round: list[tuple[_Name, float]] = []
        self._began = -math.inf

    def sizes(self, calls: Calls, now: float) -> list[float]:
        """Takes a tick's calls, and returns a factor for each of their `thinned` latencies."""
        callers = zip(thinned(calls.handlers), thinned(calls.tenants), strict=True)
        names = [(handler,) if tenant is None else (handler, tenant) for handler, tenant in callers]
        self._round += zip(names, thinned(calls.latencies), strict=True)
        if len(self._round) >= _CALLS and now - self._began >= _SECONDS:
            self._learn(now)
            self._forget()
            self._round, self._began = [], now
        sizes = {name: math.exp(self._counted_as(name).size) for name in set(names)}
        return [sizes[name] for name in names]

    def _counted_as(self, name: _Name) -> _Kind:
        while name:
            if (kind := self._kinds.get(name)) and kind.apart:
                return kind
            name = name[:-1]
        return self._rest

    def _learn(self, now: float) -> None:
        scores: dict[_Name, list[float]] = defaultdict(list)
        for name, latency in self._round:
            scores[name].append(math.log(latency + SLACK))
        level = self._level(scores)
        for length in 2, 1:
            for name in [name for name in scores if len(name) == length]:
                if not self._kinds.setdefault(name, _Kind()).apart:
                    scores[name[:-1]] += scores[name]
        for name, seen in sorted(scores.items(), key=lambda item: len(item[0])):
            kind = self._kinds[name] if name else self._rest
            kind.learn(fmean(seen) - level, len(seen), now)
            if name:
                kind.compare(self._counted_as(name[:-1]))

    def _level(self, scores: dict[_Name, list[float]]) -> float:
        """Of the dependency as a whole. Kinds weigh as in `Window.score`, so that learning leaves that be."""
        kinds = list(map(self._counted_as, scores))
        mean = fmean([math.exp(kind.size) for kind in kinds], list(map(len, scores.values())))
        levels, weights = [], []
        for kind, (name, seen) in zip(kinds, scores.items(), strict=True):
            trust = kind.trust * self._kinds.get(name[:1], _Kind()).trust
            levels.append(fmean(seen) - kind.size)
            weights.append(trust * len(seen) * (1 + math.exp(kind.size) / mean))
        return fmean(levels, weights)

    def _forget(self) -> None:
        if any(abs(self._counted_as(name).size) > _ADRIFT for name, _ in self._round[:1]):
            self._rest, self._kinds = _Kind(apart=True), {}
        if len(self._kinds) > 2 * _MOST_KINDS:
            kept = sorted(self._kinds.items(), key=lambda item: (item[1].rounds > 1, item[1].at))
            self._kinds = dict(kept[-_MOST_KINDS:])
