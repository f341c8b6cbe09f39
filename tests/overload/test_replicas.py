"""The limit beside other replicas."""

import math
from random import Random

import pytest

from tidegate.dependencies.calls import TICK, Calls
from tidegate.dependencies.limit import AdaptiveLimit
from tidegate.dependencies.replicas import Replicas
from tidegate.dependencies.window import Shape, Window

from .caller import Caller, median, pool, thrashing


@pytest.mark.parametrize(
    "share",
    [
        {"cut": 5, "measured": 0},
        {"cut": 0, "measured": 0},
        {"cut": 2**31},
        {"cut": 0, "measured": 0, "trial_cut": 0, "trial_measured": 0},
        {"cut": 0, "measured": 0, "trial_cut": 7, "trial_measured": 6},
    ],
)
def test_a_replica_that_never_answers_holds_nobody_down(share):
    caller, limits = Caller(), []
    for _ in range(200):
        caller.adaptive.hear([share])
        limits += caller.run(1, pool(20, 0.2))
    assert 20 <= median(limits) <= 40


@pytest.mark.parametrize(("theirs", "baseline"), [(0.19, 0.19), (2.0, 0.2)])
def test_replicas_pool_their_baseline_unless_they_make_different_calls(theirs, baseline):
    caller, random = Caller(), Random(0)
    for _ in range(600):
        rounds = {step: caller.adaptive.share().get(step, 0) for step in ("cut", "measured")}
        rounds["measured"] = rounds["cut"]
        queued, _ = pool(20, theirs)(caller.adaptive.limit)
        caller.adaptive.hear([rounds | {"vote": 0, "score": math.log(queued), "error": 0.001}])
        caller.run(TICK, lambda in_flight: pool(20, 0.2 * random.uniform(0.5, 1.55))(in_flight))
    assert caller.adaptive.baseline == pytest.approx(baseline, abs=0.002 if theirs < 1 else 0.02)


def among(caller, seconds, answer, **found):
    """Runs beside three replicas that follow each of its rounds at once, and always find the same."""
    limits = []
    for _ in range(round(seconds / TICK)):
        cut = caller.adaptive.share().get("cut", 0)
        caller.adaptive.hear([{"cut": cut, "measured": cut, "vote": -1} | found] * 3)
        limits += caller.run(TICK, answer)
    return limits


def test_a_replica_back_from_idling_does_not_probe_in_a_round_that_is_over():
    caller, found = Caller(), {"score": math.log(0.2), "error": 0.02}
    among(caller, 30, pool(20, 0.2), **found)
    over = [{"cut": 50, "measured": 50, "vote": -1} | found]
    caller.run(5, pool(20, 0.2), demand=1)
    caller.adaptive.hear(over)
    # The others keep a queue in front of it, whatever it does.
    caller.run(3, lambda _: (0.28, True))
    assert caller.adaptive.share()["measured"] >= 50
    assert caller.adaptive.baseline == pytest.approx(0.2, abs=0.02)


def test_a_replica_with_a_queue_of_its_own_is_not_outvoted():
    caller, found = Caller(), {"score": math.log(0.2), "error": 0.02}
    among(caller, 30, pool(20, 0.2), **found)
    among(caller, 5, pool(4, 0.2), **found)
    assert median(among(caller, 10, pool(4, 0.2), **found)) <= 7


def test_a_round_with_few_calls_is_not_pooled_once_a_better_one_has_shown_a_difference():
    replicas, pooled = Replicas(), []
    for spread, count in [(0.05, 100), (0.15, 6)]:
        replicas.probes.join()
        cut = replicas.probes.cut
        replicas.hear([{"cut": cut, "measured": cut, "score": math.log(0.2), "error": 0.05}])
        window = Window(1, 0, Shape())
        window.add(Calls([0] * count, [0.3 - spread, 0.3 + spread] * (count // 2)), 2)
        replicas.pool(window)
        pooled.append(window.pooled)
    assert pooled == [None, None]


def test_bursts_of_work_are_no_news_to_other_replicas():
    adaptive, news = AdaptiveLimit(100), []
    for tick in range(200):
        adaptive.update(Calls(saturated=tick % 50 == 10), tick * TICK)
        news.append(adaptive.news)
    assert [tick for tick in range(1, 200) if news[tick] != news[tick - 1]] == [10]


def test_a_replica_that_joins_ends_the_hold_at_the_knee():
    caller = Caller()
    caller.run(30, thrashing(40))
    caller.adaptive.hear([{"cut": 0, "measured": 0}])
    assert max(caller.run(10, pool(200))) >= 200


@pytest.mark.parametrize("limit", [1, 1.1, 1.4, 1.5, 2.75, 7])
def test_replicas_round_so_that_their_sum_is_within_one_permit(limit):
    fleet = [Replicas() for _ in range(8)]
    for one in fleet:
        one.hear([other.share() for other in fleet if other is not one])
    assert abs(sum(one.whole(limit) for one in fleet) - 8 * limit) < 1


def test_a_replica_follows_the_latest_verdict_on_thrashing():
    caller, found = Caller(), {"score": math.log(0.1), "error": 0.02}
    assert median(among(caller, 30, pool(40), verdicts=0, **found)[150:]) >= 52
    assert median(among(caller, 30, pool(40), verdicts=1, **found)[150:]) <= 44
    assert median(among(caller, 30, pool(40), verdicts=2, **found)[150:]) >= 52


def test_a_replica_that_loses_touch_for_a_moment_leaves_the_verdict_standing():
    caller, found = Caller(), {"score": math.log(0.1), "error": 0.02}
    among(caller, 20, pool(40), verdicts=1, **found)
    caller.adaptive.hear([])
    caller.run(1, pool(40))
    assert median(among(caller, 20, pool(40), verdicts=1, **found)[100:]) <= 44
    assert caller.adaptive.share()["verdicts"] == 1


def together(fleet, seconds, workers=math.inf):
    """Runs replicas on one pool. Returns their limits at each tick."""
    limits = []
    for tick in range(round(seconds / TICK)):
        shares = {one: one.adaptive.share() for one in fleet}
        answer = pool(workers)(sum(one.adaptive.limit for one in fleet))
        for one in fleet:
            one.adaptive.hear([share for other, share in shares.items() if share and other is not one])
            if tick % 10 == 9:
                one.adaptive.converge()
            one.run(TICK, lambda _: answer)  # noqa: B023
        limits.append([one.adaptive.limit for one in fleet])
    return limits


def test_newcomers_are_soon_at_full_speed_and_cost_the_first_replica_nothing():
    first = Caller(40)
    together([first], 5)
    limits = together([first, Caller(40), Caller(40)], 3)
    assert limits[20] == [40, 40, 40]
    assert min(each[0] for each in limits) >= 36


def test_newcomers_get_their_part_of_a_full_dependency_without_flooding_it():
    first = Caller()
    together([first], 5, workers=64)
    limits = together([first, Caller(), Caller(), Caller()], 12, workers=64)
    assert min(limits[-1]) >= max(limits[-1]) / 2
    assert max(map(sum, limits)) <= 2 * 64


@pytest.mark.parametrize("seconds", [0.05, 0.15])
def test_a_newcomer_that_makes_different_calls_finds_a_baseline_of_its_own(seconds):
    first, newcomer = Caller(40), Caller(40)
    together([first], 5)
    newcomer.adaptive.hear([first.adaptive.share()])
    newcomer.run(1, pool(1000, seconds))
    newcomer.adaptive.hear([])
    newcomer.run(5, pool(1000, seconds))
    assert newcomer.adaptive.baseline == pytest.approx(seconds, rel=0.05)
    assert newcomer.adaptive.limit == 40


def test_a_probe_soon_after_it_joined_does_not_set_a_newcomer_back():
    first, newcomer = Caller(100), Caller(100)
    together([first], 9)
    limits = [limit for _, limit in together([first, newcomer], 5)]
    full = limits.index(100)
    assert min(limits[full:]) < 60
    assert sum(limit < 90 for limit in limits[full:]) * TICK < 1.5


@pytest.mark.parametrize(("theirs", "keeps"), [(0.2, True), (0.03, False)])
def test_a_replica_with_quick_calls_keeps_its_share_in_a_queue_that_the_others_allow(theirs, keeps):
    caller = Caller()
    caller.run(20, pool(8, 0.01))
    others = {
        "cut": 0,
        "measured": 0,
        "limit": 8,
        "baseline": math.log(theirs),
        "loaded": math.log(1.4 * theirs),
    }
    caller.adaptive.hear([others])
    limits = []
    for step in range(100):
        limits += caller.run(0.1, lambda _, queue=0.0008 * step: (0.01 + queue, True))
    assert (median(limits[40:]) >= 7) == keeps
