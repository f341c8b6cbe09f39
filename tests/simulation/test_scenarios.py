"""What the defaults promise, on the real engine. The clock is virtual, so each run is the same."""

import pytest

from tidegate.overload.levels import Level
from tidegate.simulation.results import quantile, share
from tidegate.simulation.run import simulate
from tidegate.simulation.scenario import Scenario, built_in, load_scenario

QUICK = {"capacity-drop", "tiny", "thrashing", "too-many-requests"}


def run(name, duration=None, **settings):
    scenario = load_scenario(name)
    return simulate(scenario.model_copy(update={"duration": duration or scenario.duration}), **settings)


def marks(name):
    return [] if name in QUICK else [pytest.mark.soak]


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in built_in()])
def test_goodput_is_near_capacity_and_the_queue_is_short(name):
    scenario = load_scenario(name)
    result = simulate(scenario).dependencies["api"]
    for phase in result.phases:
        allowed = round(max(10, 50 * scenario.at(phase.start).dependencies["api"].call_time))
        if settled := result.seconds[phase.start + allowed : phase.end]:
            assert share(settled) >= 0.9
            assert phase.latency <= 2


def test_the_measure_can_tell_a_bad_limit():
    def fixed(limit):
        settings = {"api": {"adaptive": False, "max_concurrency": limit}}
        return run("tiny", 30, dependencies=settings).dependencies["api"].phases[0]

    assert fixed(1).share == pytest.approx(0.5, abs=0.03)
    assert fixed(1).reached_after is None
    assert fixed(20).latency == pytest.approx(10.8, rel=0.05)
    assert fixed(200).share < 0.5, "the dependency works on calls that have timed out"


def test_a_healthy_backlog_stays_normal():
    assert run("steady", 60).dependencies["api"].phases[0].level == "NORMAL"


def test_a_handler_that_always_takes_three_seconds_stays_normal_and_gets_its_maximum():
    model = {"workers": 10_000, "service": 3, "spread": 0, "timeout": 60}
    scenario = Scenario(duration=90, dependencies={"api": model}, sources={"jobs": {"backlog": 20_000}})
    (phase,) = simulate(scenario, dependencies={"api": {"max_concurrency": 200}}).dependencies["api"].phases
    assert (phase.level, phase.limit) == ("NORMAL", 200)


def test_a_slowdown_degrades_within_seconds_and_healing_undoes_it():
    changes = [{"at": at, "dependencies": {"api": {"service": time}}} for at, time in [(15, 1), (45, 0.1)]]
    model = {"service": 0.1, "timeout": 10}
    scenario = Scenario(dependencies={"api": model}, sources={"jobs": {"backlog": 10**6}}, changes=changes)
    levels = [second.level for second in simulate(scenario).dependencies["api"].seconds]
    assert (levels[14], levels[22], levels[44], levels[59]) == (0, Level.DEGRADED, Level.DEGRADED, 0)


def test_urgent_work_barely_notices_a_background_backlog():
    shared = load_scenario("priorities").model_copy(update={"duration": 60})
    alone = simulate(shared.model_copy(update={"sources": {"payments": shared.sources["payments"]}}))
    beside = simulate(shared)
    p99s = [quantile(result.sources["payments"].waits, 0.99) for result in (alone, beside)]
    assert p99s[1] <= 3 * p99s[0]
    assert beside.dependencies["api"].phases[0].share >= 0.85


@pytest.mark.soak
def test_replicas_do_not_take_each_others_queue_for_the_baseline():
    model = {"workers": 32, "service": 0.4, "timeout": 20}
    scenario = Scenario(
        duration=150, replicas=8, dependencies={"api": model}, sources={"jobs": {"backlog": 10**6}}
    )
    late = simulate(scenario).dependencies["api"].seconds[60:]
    assert share(late) >= 0.9
    assert quantile([second.latency / second.unloaded for second in late], 0.5) <= 2.5


def test_a_seed_repeats_a_run():
    model = {"workers": 2, "errors": 0.2}
    scenario = Scenario(duration=20, dependencies={"api": model}, sources={"jobs": {"rate": 30}})
    assert simulate(scenario, seed=1) == simulate(scenario, seed=1) != simulate(scenario, seed=2)


def test_a_gradual_change_passes_through_the_values_between():
    ramp = load_scenario("ramp")
    assert [ramp.at(second).sources["jobs"].rate for second in (19, 49, 79, 89, 90)] == [
        20,
        210,
        400,
        400,
        20,
    ]


def test_changes_a_second_apart_stay_apart():
    fields = {"duration": 4, "dependencies": {"db": {}}, "sources": {"s": {"rate": 10}}}
    scenario = Scenario.check(fields | {"changes": [{"at": 1.5}, {"at": 2.5}]}, "Scenario")
    assert [phase.end for phase in simulate(scenario).dependencies["db"].phases] == [2, 3, 4]


def after_change(model, change, seconds, replicas=1):
    """The seconds of a backlog's second phase."""
    changes = [{"at": seconds, "dependencies": {"api": change}}]
    fields = {"dependencies": {"api": model}, "sources": {"jobs": {"backlog": 10**6}}, "changes": changes}
    scenario = Scenario(duration=2 * seconds, replicas=replicas, **fields)
    return simulate(scenario).dependencies["api"].seconds[seconds:]


@pytest.mark.soak
def test_a_distant_dependency_that_thrashes_is_not_tipped_over():
    model = {"workers": 40, "service": 0.4, "spread": 0.1, "thrash": 0.5, "timeout": 30}
    assert share(after_change(model, {"network": 0.8}, 120)[60:]) >= 0.9


def test_replicas_probe_without_waiting_for_their_next_beat():
    model = {"workers": 15, "service": 0.08, "spread": 0.1, "timeout": 5}
    seconds = after_change(model, {"network": 0.06}, 30, replicas=4)
    assert share(seconds[10:]) >= 0.93


def test_replicas_that_start_together_do_not_bury_a_small_dependency():
    model = {"workers": 10, "service": 0.2, "timeout": 20}
    scenario = Scenario(
        duration=30, replicas=8, dependencies={"api": model}, sources={"jobs": {"backlog": 10**6}}
    )
    assert simulate(scenario).dependencies["api"].phases[0].latency <= 3


def test_scouts_do_not_keep_a_queue_alive():
    model = {"workers": 9, "service": 0.08, "thrash": 0.5, "timeout": 6}
    assert share(after_change(model, {"workers": 1}, 40)[20:]) >= 0.7


@pytest.mark.parametrize("workers", [6, pytest.param(40, marks=pytest.mark.soak)])
def test_replicas_find_out_together_that_a_dependency_thrashes(workers):
    model = {"workers": workers, "service": workers / 100, "spread": 0.1, "thrash": 1, "timeout": 30}
    assert share(after_change(model, {}, 50, replicas=4)) >= 0.9


@pytest.mark.soak
def test_calls_that_outlast_a_jam_pass_no_permits_on():
    model = {"workers": 46, "service": 0.29, "spread": 0.3, "thrash": 0.5, "timeout": 30}
    assert share(after_change(model, {"workers": 5}, 60, replicas=4)[30:]) >= 0.7
