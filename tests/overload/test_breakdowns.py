"""The limit alone, against dependencies that stop answering."""

import math
from random import Random

import pytest

from tidegate.dependencies.calls import TICK, Calls

from .caller import Caller, median, mixed, pool


class Brittle:
    """Shows no queue, and is down for 10 s whenever it gets more than `most` calls at once."""

    def __init__(self, caller, most):
        self.caller, self.most = caller, most
        self.crashes = []

    def __call__(self, in_flight):
        down = self.crashes and self.caller.now < self.crashes[-1] + 10
        if in_flight > self.most and not down:
            self.crashes.append(self.caller.now)
        return (0.05, False) if down or in_flight > self.most else (0.2, True)


@pytest.mark.parametrize("most", [6, 30])
def test_a_dependency_that_crashes_is_not_brought_down_again_and_again(most, caplog):
    caller = Caller()
    brittle = Brittle(caller, most)
    caller.run(150, brittle)
    limits = caller.run(150, brittle)
    assert len(brittle.crashes) <= 5
    assert 0.9 * most <= median(limits) <= most
    assert "just after its limit rose" in caplog.text


def test_a_wall_that_has_gone_is_passed():
    caller = Caller(100)
    caller.run(60, Brittle(caller, 30))
    assert caller.adaptive.limit <= 31
    assert max(caller.run(60, pool(1000, 0.2))) == 100


@pytest.mark.parametrize("up", [2, 4, 7, 15])
def test_outages_that_come_by_themselves_leave_no_lasting_wall(up):
    caller = Caller()
    for _ in range(8):
        caller.run(up, pool(60, 0.3))
        caller.run(5, lambda _: (0.05, False))
    caller.run(45, pool(60, 0.3))
    assert median(caller.run(10, pool(60, 0.3))) >= 60


@pytest.mark.parametrize(("heard", "kept"), [({"struck": 1}, True), ({}, False)])
def test_an_outage_that_another_replica_caused_leaves_the_wall_standing(heard, kept):
    caller = Caller(100)
    brittle = Brittle(caller, 30)
    while len(brittle.crashes) < 4:
        caller.run(1, brittle)
    caller.run(20, brittle)
    caller.adaptive.hear([{"cut": 0, "measured": 0} | heard])
    caller.run(5, lambda _: (0.05, False))
    caller.adaptive.hear([])
    assert (max(caller.run(10, pool(1000, 0.2))) <= 30) == kept


def test_a_replica_with_no_wall_keeps_to_that_of_the_others():
    first, second = Caller(100), Caller(100)
    first.run(60, Brittle(first, 30))
    second.adaptive.hear([first.adaptive.share()])
    assert max(second.run(20, pool(1000, 0.2))) <= 31
    second.adaptive.hear([])
    assert max(second.run(20, pool(1000, 0.2))) == 100


@pytest.mark.parametrize("seed", range(4))
def test_calls_that_fail_by_chance_are_no_outage(seed, caplog):
    caller, random = Caller(50), Random(seed)
    limits = caller.run(400, lambda _: (random.uniform(0.5, 1.5), random.random() > 0.7))
    assert median(limits[-1000:]) >= 25
    assert "all failed" not in caplog.text


def test_a_bad_message_between_bursts_is_no_wall(caplog):
    caller = Caller()
    for _ in range(6):
        caller.run(1.5, pool(1000, 0.2))
        caller.running.clear()
        for tick in range(200):
            caller.now += TICK
            caller.adaptive.update(Calls(failures=int(tick in (5, 110, 130))), caller.now)
    assert "all failed" not in caplog.text


@pytest.mark.parametrize("spread", [0.4, 0.8])
@pytest.mark.parametrize("seed", [1, 4, 5, 44])
def test_uneven_calls_are_soon_back_after_an_outage(seed, spread):
    caller, random = Caller(), Random(seed)

    def answer(in_flight):
        return random.lognormvariate(math.log(0.3), spread) * max(1, in_flight / 40), True

    caller.run(random.uniform(5, 30), answer)
    caller.run(random.uniform(3, 25), lambda _: (0.05, False))
    assert 36 <= median(caller.run(10, answer)[50:]) <= 100


@pytest.mark.parametrize("seconds", [1, 8])
def test_work_goes_on_when_every_running_call_hangs(seconds, caplog):
    caller = Caller()
    caller.run(20, pool(20))
    caller.run(seconds, lambda _: (250, True))
    hung = len(caller.running)
    caller.run(10, lambda in_flight: pool(20)(in_flight - hung))
    assert 20 <= median(caller.run(10, lambda in_flight: pool(20)(in_flight - hung))) - hung <= 40
    assert "hang while newer ones succeed" in caplog.text


def test_hung_calls_that_were_cancelled_keep_no_permits():
    caller = Caller()
    caller.run(20, pool(50))
    caller.run(1, lambda _: (250, True))
    hung = len(caller.running)
    caller.run(10, lambda in_flight: pool(50)(in_flight - hung))
    caller.running = sorted(call for call in caller.running if call[0] < 250)
    assert median(caller.run(60, pool(50))[300:]) <= 80
    assert median(caller.run(30, pool(10))[150:]) <= 20


@pytest.mark.parametrize("seed", range(4))
def test_a_few_very_slow_calls_are_not_taken_for_hung(seed, caplog):
    caller = Caller()
    caller.run(200, mixed(caller, Random(seed), 30, 0.05, 10, 0.01))
    assert "hang" not in caplog.text


def test_the_limit_recovers_once_calls_that_seemed_to_hang_have_succeeded(caplog):
    limits = []
    for seed in range(6):
        caller = Caller(200)
        caller.run(12, pool(30))
        limits += caller.run(300, mixed(caller, Random(seed), 100, 0.02, 60, 0.05))
    assert median(limits) >= 40
    assert caplog.text.count("hang while") <= 12


def test_a_dependency_that_has_stopped_gets_few_scouts():
    caller = Caller()
    before = max(caller.run(20, pool(20))[-20:])
    assert max(caller.run(200, lambda _: (250, True))) <= before + 6


def test_a_pause_is_not_taken_for_calls_that_hang(caplog):
    caller = Caller()
    caller.run(20, pool(100))
    caller.run(5, lambda _: (25 - caller.now + TICK, True))
    assert median(caller.run(5, pool(100))) <= 200
    assert "hang" not in caplog.text
