"""The limit alone, against dependencies that the simulator does not model."""

import math
from random import Random
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate.dependencies.calls import TICK, Calls
from tidegate.dependencies.limit import INITIAL, AdaptiveLimit

from .caller import Caller, median, pool, queue, thrashing


def test_a_few_very_fast_calls_do_not_collapse_the_limit():
    random = Random(0)
    limits = Caller(100).run(120, lambda _: (0.005 if random.random() < 0.01 else 0.3, True))[100:]
    assert median(limits) == 100
    assert min(limits) >= 50


def test_instant_errors_do_not_raise_the_limit():
    random = Random(0)

    def answer(in_flight):
        return (random.uniform(0.05, 0.15), True) if in_flight <= 30 else (0.002, False)

    limits = Caller().run(60, answer)[50:]
    assert 27 <= median(limits) <= 33
    assert max(limits) < 45


def test_a_quiet_hour_does_not_raise_the_limit():
    caller = Caller()
    assert set(caller.run(3600, pool(20, 1), demand=2)) == {INITIAL}
    assert max(caller.run(60, pool(20, 1))) <= 40


def test_errors_at_any_load_do_not_collapse_the_limit():
    caller, random = Caller(), Random(0)
    caller.run(20, pool(30))
    limits = caller.run(60, lambda in_flight: (pool(30)(in_flight)[0], random.random() > 0.3))
    assert 30 <= median(limits[100:]) <= 60


def test_it_comes_back_from_an_outage():
    caller = Caller()
    caller.run(20, pool(100))
    assert caller.run(20, lambda _: (0.01, False))[-1] == 1
    assert 100 <= median(caller.run(10, pool(100))[50:]) <= 200


def test_new_capacity_is_found_although_its_latency_looks_like_the_usual_queue():
    caller = Caller()
    assert median(caller.run(18, pool(3))[100:]) < 9
    assert max(caller.run(10, pool(60, 0.135))) >= 60


@pytest.mark.parametrize("after", [100, 110, 120])
def test_quicker_calls_are_not_taken_for_more_capacity_until_the_next_regular_probe(after):
    caller = Caller()
    caller.run(after, pool(20, 1))
    assert sum(limit > 40 for limit in caller.run(60, pool(20, 0.5))) * TICK < 5


def test_calls_of_microseconds_are_never_throttled():
    adaptive, random, limits = AdaptiveLimit(1000), Random(0), []
    for tick in range(600):
        now, latency = tick * TICK, random.uniform(1e-6, 5e-5)
        adaptive.update(Calls([now] * 1000, [latency] * 1000, saturated=True), now)
        limits.append(adaptive.limit)
    assert set(limits[10:]) == {1000}


def test_a_probe_that_hung_calls_starve_is_given_up():
    caller, now = Caller(20), 0
    while caller.run(TICK, pool(1000))[0] != 11:
        assert caller.now < 30
    for tick in range(50):
        now = caller.now + tick * TICK
        caller.adaptive.update(Calls(saturated=True), now)
    assert caller.adaptive.limit == 20


numbers = st.floats() | st.integers() | st.text(max_size=2) | st.none()
figures = [
    "cut",
    "measured",
    "limit",
    "vote",
    "score",
    "error",
    "goodput",
    "goodput_error",
    "verdicts",
    "place",
    "struck",
    "wall",
]
names = st.sampled_from([*figures, *(f"trial_{name}" for name in figures), "other"])
peers = st.lists(st.dictionaries(names, numbers | st.integers(0, 3)), max_size=3)
ticks = st.tuples(
    st.lists(st.floats(0, 100), max_size=30), st.integers(0, 20), st.integers(0, 60), st.booleans(), peers
)


@given(st.integers(1, 50), st.lists(ticks, max_size=30))
def test_the_limit_stays_in_range_whatever_it_sees_or_hears(maximum, steps):
    adaptive = AdaptiveLimit(maximum)
    for tick, (latencies, lost, running, saturated, heard) in enumerate(steps * 5):
        now = tick * 10.0
        adaptive.hear(heard)
        adaptive.converge()
        calls = Calls([now] * len(latencies), latencies, [now] * lost, saturated=saturated, in_flight=running)
        with patch("tidegate.dependencies.limit.log") as log:
            adaptive.update(calls, now)
        log.exception.assert_not_called()
        assert 1 <= adaptive.limit <= maximum
        assert all(map(math.isfinite, adaptive.share().values()))


def test_a_jam_cuts_the_limit_before_the_calls_in_it_end():
    caller = Caller()
    caller.run(20, pool(60))
    limits = caller.run(1, lambda _: (5, True))
    assert limits[0] >= 30
    assert limits[-1] <= 3


def test_calls_that_time_out_together_are_not_the_end_of_a_jam():
    caller = Caller()
    caller.run(30, pool(8, 0.2))
    adaptive, began, running = caller.adaptive, caller.now, 12
    for tick in range(1, 70):
        calls = Calls(saturated=True)
        if tick == 60:
            calls.timeouts, running = [began] * running, 0
        elif running and tick % 8 == 0:
            calls.starts, calls.latencies = [began], [tick * TICK]
        calls.in_flight = running
        adaptive.update(calls, began + tick * TICK)
    assert adaptive.limit <= 2


def test_a_pause_is_no_drop_in_capacity():
    caller = Caller()
    caller.run(20, pool(60))
    resumes = caller.now + 1
    limits = caller.run(3, lambda in_flight: (pool(60)(in_flight)[0] + max(resumes - caller.now, 0), True))
    assert min(limits) <= 3
    assert median(limits[13:]) >= 40


def test_calls_that_hang_do_not_stop_the_ones_that_pass_them():
    caller = Caller(100)
    caller.run(15, pool(200))
    hanging = iter([30] * 90)
    assert min(caller.run(3, lambda _: (next(hanging, 0.1), True))) >= 50


def test_a_dependency_that_got_slower_gets_its_calls_back_within_ten_of_them():
    caller, random = Caller(), Random(0)
    caller.run(20, pool(20, 0.05))
    limits = caller.run(7, lambda in_flight: pool(20, random.uniform(0.2, 0.8))(in_flight))
    assert min(limits) <= 3
    assert median(limits[50:]) >= 15


def test_a_dependency_that_thrashes_is_held_at_its_knee_until_that_moves():
    caller = Caller()
    assert 38 <= median(caller.run(30, thrashing(40))[100:]) <= 43
    assert 110 <= median(caller.run(20, thrashing(120))[100:]) <= 130


@pytest.mark.parametrize("seed", range(4))
def test_a_knee_that_has_moved_up_is_found_behind_noise(seed):
    caller, random = Caller(), Random(seed)

    def noisy(workers):
        return lambda in_flight: (random.uniform(0.1, 1.9) * 10 * thrashing(workers)(in_flight)[0], True)

    caller.run(150, noisy(200))
    assert median(caller.run(70, noisy(500))[-100:]) >= 440


@pytest.mark.parametrize("seconds", [0.05, 0.1, 0.3, 1])
@pytest.mark.parametrize("workers", [10, 30, 45, 60, 100])
def test_calls_that_end_in_waves_are_not_taken_for_thrashing(workers, seconds):
    limits = Caller().run(max(30, 100 * seconds), pool(workers, seconds))
    assert median(limits[len(limits) // 2 :]) >= 1.25 * workers


def test_a_quota_under_the_knee_is_crept_up_to():
    caller = Caller()
    caller.run(30, thrashing(40))
    limits = caller.run(30, lambda in_flight: (0.1, True) if in_flight <= 25 else (0.02, False))[100:]
    assert median(limits) >= 23
    assert max(limits) <= 30


def test_the_knee_is_soon_regained_after_an_outage():
    caller = Caller()
    caller.run(30, thrashing(40))
    caller.run(3, lambda _: (0.01, False))
    assert 38 <= max(caller.run(5, thrashing(40))) <= 46


def test_a_dependency_that_stops_thrashing_gets_a_queue_again():
    caller = Caller()
    caller.run(30, thrashing(40))
    assert median(caller.run(200, pool(40))) <= 43
    caller.run(120, pool(40))
    assert median(caller.run(30, pool(40))) >= 52


def test_very_uneven_calls_are_not_held_at_a_knee_that_cuts_cannot_find():
    caller, random = Caller(), Random(0)
    caller.run(60, thrashing(20))
    limits = caller.run(60, lambda in_flight: pool(20, 2 if random.random() < 0.05 else 0.2)(in_flight))
    assert median(limits[300:]) >= 26


def test_a_slightly_slower_dependency_is_not_cut_below_its_knee():
    caller, random = Caller(), Random(0)

    def noisy(factor):
        return lambda in_flight: (factor * random.uniform(0.1, 1.9) * 10 * thrashing(300)(in_flight)[0], True)

    caller.run(120, noisy(1))
    assert median(caller.run(100, noisy(1.08))) >= 260


def test_the_search_outlives_its_own_error(caplog):
    caller = Caller()
    caller.run(10, pool(20))
    for _ in range(20):
        caller.now += 0.1
        caller.adaptive.update(Calls([caller.now], [-1.0], saturated=True), caller.now)
    assert "begins again" in caplog.text
    assert median(caller.run(20, pool(100))[100:]) >= 100


def test_lone_slow_calls_leave_the_baseline_a_number():
    caller = Caller()
    caller.run(20, pool(30))
    for tick in range(2000):
        now, lone = caller.now + tick * TICK, tick % 40 == 0
        caller.adaptive.update(Calls([now - 0.3] * lone, [0.3] * lone, failures=tick % 40 == 20), now)
    assert 0.09 < caller.adaptive.baseline < 0.31


def test_calls_that_hang_in_a_pause_do_not_hold_up_the_rest():
    caller, random = Caller(), Random(0)
    caller.run(20, pool(60))
    resumes = caller.now + 2

    def answer(in_flight):
        if caller.now >= resumes:
            return pool(60)(in_flight)
        return 30 if random.random() < 0.1 else resumes - caller.now + random.uniform(0, 0.1), True

    assert median(caller.run(4, answer)[25:]) >= 40


def test_a_slow_spell_that_has_passed_is_not_waited_out():
    caller, random = Caller(100), Random(0)
    caller.run(15, pool(1000))
    caller.run(0.5, lambda _: (random.uniform(1, 15), True))
    limits = caller.run(4, pool(1000))
    assert min(limits) <= 3
    assert max(limits[20:]) >= 50


def test_a_queue_that_only_cache_misses_stand_in_stays_short():
    caller, random = Caller(), Random(0)
    latency = queue(caller, 5)

    def answer(_):
        if random.random() > 0.1:
            return 0.002, True
        return latency(random.lognormvariate(math.log(0.2), 0.4)), True

    assert 5 <= median(caller.run(120, answer)[600:]) <= 12
