"""How much longer some kinds of call take than others, so that a shift among them is not taken for a queue.

Priorities and fair turns make the mix follow the limit: each added permit goes to whoever has a backlog. If
those calls are the slower ones, latency rises with the limit although the dependency has room.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from tidegate.dependencies.calls import Calls
from tidegate.dependencies.window import SLACK, thinned

type _Name = tuple[object, ...]
"""A handler and a tenant; a handler, for its other tenants; or nothing, for the other handlers."""

ONLY_KIND = object()
"""The caller of a dependency that can have no other. Hundreds of those would each take a part of the tick."""

_SECONDS, _CALLS = 0.25, 12
"""The least in a round, after which sizes are revised."""
_LATEST = 100
"""Calls that are compared, as having met the same queue. Fewer may all be from one tenant's turn."""
_STEADY, _WATCHFUL = 0.03, 0.15
"""Shares of a round's difference that are learnt: by a kind that counts apart, and by one that may yet."""
_APART, _ALIKE = math.log(1.5), math.log(1.2)
"""From its peers: where a kind begins to count apart, and where it stops."""
_CHANCE = 3
"""Standard errors that luck may add to that difference, among many tenants."""
_SPREAD_OF = 200
"""Calls that the variance is averaged over."""
_FEW = 3
_KNOWN = 20
"""Calls of a kind before they say anything of the dependency. Until then they show only their own size."""
_MOST_KINDS = 1024
_ADRIFT, _PULL = 8, 0.05
"""Only differences between sizes mean anything, so all may wander together. Past this they are drawn back."""
_STALE = 200
"""Rounds without a call, after which the others may have wandered away from a kind."""


class _Seen(NamedTuple):
    score: float
    """The mean logarithm of latency."""
    calls: int


@dataclass(slots=True)
class _Kind:
    size: float = 0.0
    """The logarithm of its latency, less that of the dependency as a whole."""
    apart: bool = False
    calls: int = 0
    recent: float = 0.0
    """The calls that `size` rests on."""
    round: int = 0
    """Of its latest calls."""

    @property
    def is_witness(self) -> bool:
        return self.apart and self.calls >= _KNOWN

    def learn(self, size: float, calls: int) -> None:
        self.calls, self.recent = self.calls + calls, (1 - _WATCHFUL) * self.recent + calls
        self.size += max(calls / self.calls, _STEADY if self.apart else _WATCHFUL) * (size - self.size)

    def compare(self, peers: _Kind, variance: float) -> None:
        gap = abs(self.size - peers.size)
        if self.apart:
            self.apart = gap > _ALIKE
        elif gap > _APART + _CHANCE * math.sqrt(variance / self.recent):
            self.apart, self.calls = True, min(self.calls, _FEW)  # It may be only halfway to its new size.


class Mix:
    def __init__(self) -> None:
        self._kinds: dict[_Name, _Kind] = {}
        self._level = 0.0
        """The logarithm of the latency of a call of size 1, in the latest round that had known kinds."""
        self._variance = 0.5
        """Of the logarithm of latency, within a kind."""
        self._round: list[tuple[_Name, float]] = []
        self._latest: list[tuple[_Name, float]] = []
        self._began = -math.inf
        self._rounds = 0

    def sizes(self, calls: Calls, now: float) -> list[float]:
        """Takes a tick's calls, and returns a factor for each of their `thinned` latencies, or none."""
        if calls.handlers[0] is ONLY_KIND:
            return []
        callers = zip(thinned(calls.handlers), thinned(calls.tenants), strict=True)
        names = [(handler,) if tenant is None else (handler, tenant) for handler, tenant in callers]
        if not self._kinds:
            self._kinds = {first[:1]: _Kind(calls=_KNOWN) for first in names}
            self._kinds[()] = _Kind(apart=True, calls=_KNOWN)
            self._level = math.log(calls.latencies[0] + SLACK)
        self._round += zip(names, [math.log(one + SLACK) for one in thinned(calls.latencies)], strict=True)
        distinct: set[_Name] = set(names)
        self._renew(distinct)
        complete = len(self._round) >= _CALLS and now - self._began >= _SECONDS
        if complete or any(map(self._is_new, distinct)):
            self._learn()
            self._round, self._began = [], now
        sizes = {name: math.exp(self._counted_as(name).size) for name in distinct}
        return [sizes[name] for name in names]

    def _counted_as(self, name: _Name) -> _Kind:
        while not ((kind := self._kinds.get(name)) and kind.apart):
            name = name[:-1]
        return kind

    def _is_new(self, name: _Name) -> bool:
        handler = self._kinds.get(name[:1])
        return handler is None or min(handler.calls, self._counted_as(name).calls) < _KNOWN

    def _renew(self, names: set[_Name]) -> None:
        """A kind that has been away is measured anew."""
        for name in names:
            kinds = self._kinds.get(name), self._kinds.get(name[:1]), self._counted_as(name)
            for kind in filter(None, kinds):
                if self._rounds - kind.round > _STALE:
                    kind.calls, kind.recent = 0, 0
                kind.round = self._rounds

    def _learn(self) -> None:
        self._rounds += 1
        self._latest = (self._latest + self._round)[-max(_LATEST, len(self._round)) :]
        seen = self._summed_up(self._latest)
        fresh = seen if len(self._round) == len(self._latest) else self._summed_up(self._round)
        known = [(kind, one) for name, one in seen.items() if (kind := self._kinds[name]).is_witness]
        if known:
            self._level = _level(known)
        for name, score in self._round:
            if (kind := self._kinds[name]).calls >= _FEW:
                self._variance += ((score - self._level - kind.size) ** 2 - self._variance) / _SPREAD_OF
        for name, one in reversed(fresh.items()):
            self._kinds[name].learn(seen[name].score - self._level, one.calls)
            # Of many tenants, some begin with a rare, dear call. Its queue must not pass for their size.
            if len(name) == 1 or (name and self._kinds[name].calls >= _FEW):
                self._kinds[name].compare(self._counted_as(name[:-1]), self._variance)
        if len(self._kinds) > 2 * _MOST_KINDS:
            kept = sorted(
                self._kinds.items(), key=lambda item: (item[1].apart, item[1].calls > 1, item[1].round)
            )
            self._kinds = dict(kept[-_MOST_KINDS:]) | {(): self._kinds[()]}

    def _summed_up(self, calls: list[tuple[_Name, float]]) -> dict[_Name, _Seen]:
        """Members come before their peers, where each has one vote: a flood must not pass for them all."""
        votes: dict[_Name, list[_Seen]] = defaultdict(list)
        for name, score in calls:
            votes[name].append(_Seen(score, 1))
        seen = {}
        for length in 2, 1, 0:
            for name in [name for name in votes if len(name) == length]:
                scores, counts = zip(*votes[name], strict=True)
                seen[name] = _Seen(fmean(scores), sum(counts))
                kind = self._kinds.setdefault(name, _Kind(round=self._rounds))
                # A new tenant votes, or a stream of them would hide a queue.
                if not kind.apart and (length == 2 or kind.calls >= _KNOWN):
                    votes[name[:-1]].append(seen[name])
        return seen


def _level(kinds: list[tuple[_Kind, _Seen]]) -> float:
    """They weigh as in `Window.score`, so that learning their sizes leaves that as it is."""
    mean = fmean([math.exp(kind.size) for kind, _ in kinds], [seen.calls for _, seen in kinds])
    weights = [seen.calls * (1 + math.exp(kind.size) / mean) for kind, seen in kinds]
    adrift = math.log(mean)
    pull = _PULL * math.copysign(max(abs(adrift) - _ADRIFT, 0), adrift)
    return fmean([seen.score - kind.size for kind, seen in kinds], weights) + pull
