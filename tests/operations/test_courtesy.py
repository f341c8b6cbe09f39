"""The limit that keeps a replay out of live work's way, against a dependency that is only a formula."""

import random
from statistics import fmean

import pytest

from tidegate.operations.courtesy import Courtesy


def limits(seconds, dependency, spread):
    """One for each tick. `dependency(now)` gives its spare slots and its unloaded time."""
    courtesy, chance, found, owed = Courtesy(0), random.Random(1), [], 0.0
    for tick in range(seconds * 10):
        slots, unloaded = dependency(tick / 10)
        usual = unloaded * max(1, courtesy.limit / slots)
        count, owed = divmod(owed + courtesy.limit * 0.1 / usual, 1)
        times = [usual * chance.lognormvariate(0, spread) for _ in range(int(count))]
        courtesy.update(times, usual, True, tick / 10)
        found.append(courtesy.limit)
    return found


@pytest.mark.parametrize(
    ("unloaded", "spread", "most"), [(0.02, 0.1, 1.15), (0.05, 0.7, 1.3), (0.5, 0.3, 1.3)]
)
def test_it_settles_at_the_edge_of_the_capacity(unloaded, spread, most):
    assert 0.85 * 40 < fmean(limits(200, lambda _: (40, unloaded), spread)[1000:]) < most * 40


def test_it_gives_way_when_less_is_spare_and_comes_back():
    found = limits(60, lambda now: (10 if 20 < now < 40 else 40, 0.02), 0.1)
    assert max(found[230:400]) <= 13
    assert fmean(found[500:]) > 36


def test_a_dependency_that_stays_slower_becomes_the_norm():
    assert fmean(limits(60, lambda now: (40, 0.02 if now < 20 else 0.06), 0.1)[450:]) > 36
