import math
from random import Random

import pytest
from pydantic import ValidationError

from tidegate.overload.classifier import Change, Classifier
from tidegate.overload.levels import Level
from tidegate.overload.thresholds import DEFAULTS, Thresholds

POOL = Thresholds(elevated=10, degraded=20, severe=30, critical=40)


def pool_classifier(**overrides):
    classifier = Classifier({"pool": Thresholds(**overrides)})
    classifier.define("pool", POOL)
    return classifier


def changes(classifier, value_at, seconds):
    """Reads the signal ten times a second. `None` is no reading."""
    seen = []
    for tick in range(seconds * 10):
        if (value := value_at(tick / 10)) is not None:
            classifier.read("db", {"pool": value}, tick / 10)
        seen += [(round(tick / 10), change.after) for change in classifier.update(tick / 10)]
    return seen


def test_a_level_rises_at_once_and_names_its_cause():
    classifier = pool_classifier()
    classifier.read("db", {"pool": 35, "timeouts": 0.1}, 0)
    assert classifier.update(0) == [Change("db", Level.NORMAL, Level.SEVERE, "pool", 35)]
    assert (classifier.cause("db"), classifier.readings("db")["timeouts"]) == ("pool", 0.1)
    assert (classifier.level("mail"), classifier.cause("mail")) == (Level.NORMAL, "")


def test_it_falls_one_step_at_a_time():
    classifier = pool_classifier()
    seen = changes(classifier, lambda now: 50 if now < 1 else 0, 20)
    assert seen == [(0, 4), (3, 3), (5, 2), (7, 1), (9, 0)]
    assert classifier.cause("db") == ""


def test_a_level_with_no_new_readings_ends():
    classifier = pool_classifier()
    assert changes(classifier, lambda now: None if now else 20, 20) == [(0, 2), (7, 1), (9, 0)]
    assert not classifier.readings("db")


def test_another_signal_takes_over_as_the_cause():
    classifier = pool_classifier()
    for second in range(10):
        classifier.read("db", {"pool": 0 if second else 30, "timeouts": 0.1}, second)
        classifier.update(second)
    assert (classifier.level("db"), classifier.cause("db")) == (Level.ELEVATED, "timeouts")


@pytest.mark.parametrize("threshold", [10, 20, 30, 40])
@pytest.mark.parametrize("noise", [0.02, 0.05, 0.1])
def test_a_hovering_signal_changes_the_level_at_most_twice_in_ten_minutes(threshold, noise):
    random = Random(0)
    values = [threshold * (1 + random.uniform(-noise, noise)) for _ in range(600)]
    assert 1 <= len(changes(pool_classifier(), lambda now: values[int(now)], 600)) <= 2


def test_a_signal_that_swings_across_both_thresholds_soon_stops_moving_the_level():
    seen = changes(pool_classifier(), lambda now: 11 if now % 10 < 5 else 6, 600)
    assert seen[-1] == (20, Level.ELEVATED)


def test_settings_override_a_signal_field_by_field():
    classifier = pool_classifier(severe="off", critical="off", stable_for="10s")
    assert changes(classifier, lambda now: 50 if now < 1 else 0, 30) == [(0, 2), (11, 1), (21, 0)]


def test_a_moved_threshold_does_not_keep_the_default_exit():
    merged = Thresholds(elevated="50%").over(DEFAULTS["memory"])
    assert [(step.enter, step.exit) for step in merged.steps()[:2]] == [(0.5, 0.35), (0.85, 0.82)]


@pytest.mark.parametrize(
    ("signal", "value", "level"),
    [
        ("latency_p99", 60, Level.NORMAL),
        ("cpu", 1, Level.NORMAL),
        ("latency_ratio", math.inf, Level.SEVERE),
        ("memory", math.nan, Level.NORMAL),
        ("unheard_of", 1e9, Level.NORMAL),
    ],
)
def test_defaults(signal, value, level):
    classifier = Classifier({})
    classifier.read("db", {signal: value}, 0)
    classifier.update(0)
    assert classifier.level("db") == level


def test_thresholds_are_written_as_people_write_them():
    written = Thresholds(elevated=" 250MS ", degraded="50%", severe="2", critical="Off")
    assert [step.enter for step in written.steps()] == [0.25, 0.5, 2]


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"elevated": 2, "severe": 1}, "must not be above severe"),
        ({"elevated": 2, "elevated_exit": 3}, "must not be above elevated"),
        ({"elevated": "soon"}, "expected a number"),
        ({"elevated": math.nan}, "elevated"),
        ({"elevatde": 1}, "elevatde"),
    ],
)
def test_bad_thresholds_are_refused(values, problem):
    with pytest.raises(ValidationError, match=problem):
        Thresholds(**values)
