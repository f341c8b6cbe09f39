import errno
from random import Random
from unittest.mock import Mock

import pytest

from tidegate.dependencies.calls import Calls
from tidegate.overload.classifier import Classifier
from tidegate.overload.levels import Level
from tidegate.overload.process import ProcessSignals
from tidegate.overload.signals import DependencySignals


def levels(latencies_at, seconds):
    """The level at each second, given the latencies of each tick."""
    signals, classifier, seen = DependencySignals(), Classifier({}), []
    for tick in range(seconds * 10):
        now, latencies = tick / 10, latencies_at(tick / 10)
        classifier.read("db", signals.measure(Calls([now] * len(latencies), latencies), now), now)
        classifier.update(now)
        seen.append(classifier.level("db"))
    return seen[::10]


def test_a_dependency_that_stays_slower_becomes_the_norm():
    seen = levels(lambda now: [0.05 if now < 30 else 0.5] * 5, 400)
    assert (max(seen[:30]), seen[33], seen[60]) == (Level.NORMAL, Level.DEGRADED, Level.DEGRADED)
    assert max(seen[30 + 360 :]) == Level.NORMAL


def test_healing_undoes_a_slowdown():
    seen = levels(lambda now: [0.5 if 30 <= now < 60 else 0.05] * 5, 80)
    assert (seen[59], seen[68]) == (Level.DEGRADED, Level.NORMAL)


@pytest.mark.parametrize(
    "latencies_at",
    [
        pytest.param(lambda now: [3.0] * (now % 3 == 0), id="always 3 s"),
        pytest.param(lambda now: [1e-6 if now < 30 else 1e-3] * 50, id="microseconds"),
        pytest.param(lambda now: [1e-5] * 500 if now < 0.5 else [0.2] * 3, id="repeats first"),
        pytest.param(lambda now: [0.5 if now == 30 else 0.01] * 50, id="one stall"),
        pytest.param(lambda now: [Random(now).expovariate(5)] * (now % 1 == 0), id="few and uneven"),
    ],
)
def test_what_is_healthy_stays_normal(latencies_at):
    assert max(levels(latencies_at, 300)) == Level.NORMAL


def test_shares_of_calls():
    calls = Calls([0] * 39, [0.1] * 39, timeouts=[0] * 21, push_backs=[0] * 30, failures=10, retries=25)
    readings = DependencySignals().measure(calls, 0)
    assert (readings["timeouts"], readings["push_back"], readings["retry_ratio"]) == (0.2, 0.3, 0.25)


def test_no_calls_give_no_readings_and_one_timeout_is_no_trend():
    signals = DependencySignals()
    assert signals.measure(Calls(), 0) == {}
    readings = signals.measure(Calls(timeouts=[0]), 1)
    assert readings["timeouts"] == 0
    assert "latency_ratio" not in readings


def test_loop_lag_counts_once_it_repeats():
    signals = ProcessSignals()
    lags = [signals.measure(tick / 10, lag, False)["loop_lag"] for tick, lag in enumerate([9, 0, 0, 2, 2, 2])]
    assert lags == [0, 0, 0, 0, 2, 2]


CGROUPS = {
    "v2, in a container": {
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/memory.max": "1000\n",
        "sys/fs/cgroup/memory.current": "990\n",
        "sys/fs/cgroup/memory.stat": "anon 900\ninactive_file 60\nactive_file 30\n",
    },
    "v2, limited by a parent": {
        "proc/self/cgroup": "0::/slice/unit\n",
        "sys/fs/cgroup/slice/unit/memory.max": "max\n",
        "sys/fs/cgroup/slice/memory.max": "1000\n",
        "sys/fs/cgroup/slice/memory.current": "900\n",
        "sys/fs/cgroup/slice/memory.stat": "inactive_file 0\n",
    },
    "v1, named by the host's path": {
        "proc/self/cgroup": "5:cpu:/docker/abc\n4:memory:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 100\n",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_memory_leaves_out_cache_and_only_alerts_once_buffers_are_empty(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    signals = ProcessSignals(tmp_path)
    assert (signals.measure(0, 0, buffered=True)["memory"], signals.memory_alert) == (0.9, False)
    assert (signals.measure(1, 0, buffered=False)["memory"], signals.memory_alert) == (0, True)


def test_with_no_cgroup_memory_is_a_share_of_the_machine(tmp_path):
    assert 0 < ProcessSignals(tmp_path).measure(0, 0, buffered=True)["memory"] < 0.8


def test_with_no_file_descriptor_left_the_last_memory_reading_stands(tmp_path, monkeypatch):
    signals = ProcessSignals(tmp_path)
    before = signals.measure(0, 0, buffered=True)["memory"]
    monkeypatch.setattr("psutil.Process.memory_info", Mock(side_effect=OSError(errno.EMFILE, "")))
    assert signals.measure(1, 0, buffered=True)["memory"] == before
