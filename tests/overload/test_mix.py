"""Telling the size of a kind of call from a change in the dependency."""

import itertools
from random import Random
from statistics import geometric_mean

import pytest

from tidegate.dependencies.calls import TICK, Calls
from tidegate.dependencies.mix import Mix


class Feed:
    def __init__(self):
        self.mix, self.now, self.random = Mix(), 0.0, Random(0)

    def __call__(self, tenants, seconds):
        """One tick's calls. Returns each one's latency over its size."""
        self.now += TICK
        latencies = [seconds(tenant) * self.random.lognormvariate(0, 0.4) for tenant in tenants]
        calls = Calls(latencies=latencies, handlers=["handler"] * len(tenants), tenants=tenants)
        return [one / size for one, size in zip(latencies, self.mix.sizes(calls, self.now), strict=True)]


def test_tenants_whose_calls_come_in_runs_are_told_apart():
    feed, ratios = Feed(), {0: [], 1: []}
    for turn in range(120):
        tenant = turn % 10
        for _ in range(3):
            found = feed([tenant] * 4, lambda name: 1 if name % 2 else 0.02)
            ratios[tenant % 2] += found * (turn > 80)
    assert 0.7 < geometric_mean(ratios[0]) / geometric_mean(ratios[1]) < 1.4


@pytest.mark.parametrize("tenants", [1, 3, 50, 10**9])
@pytest.mark.parametrize("each_tick", [1, 30])
def test_a_slowdown_of_every_tenant_is_not_taken_for_their_size(tenants, each_tick):
    feed = Feed()

    def run(seconds):
        ticks = ([feed.random.randrange(tenants) for _ in range(each_tick)] for _ in range(200))
        return geometric_mean(itertools.chain(*(feed(names, lambda _: seconds) for names in ticks)))

    before = run(0.05)
    assert 8 < run(0.5) / before < 12


def test_sizes_do_not_wander_without_end_and_a_tenant_that_was_away_catches_up():
    feed = Feed()

    def run(ticks, tenants, seconds):
        return [ratio for _ in range(ticks) for ratio in feed(tenants * 4, seconds)][-40:]

    run(30, [0, 1, 2, "away"], lambda name: 0.001 if name == "away" else 0.1)
    for turn in range(60):
        ratios = run(100, [0, 1, 2], lambda name, slow=turn % 3: 1 if name == slow else 0.1)
    assert geometric_mean(ratios) > 1e-7
    before = run(300, [0, 1, 2], lambda _: 0.1)
    assert 0.4 < geometric_mean(run(10, ["away"], lambda _: 0.001)) / geometric_mean(before) < 2.5


def test_it_remembers_a_bounded_number_of_tenants():
    feed = Feed()
    for tick in range(60):
        feed(list(range(tick * 200, tick * 200 + 200)), lambda _: 0.1)
    assert len(feed.mix._kinds) <= 2048
