"""The alert rules, under promtool. Each story lists every alert that fires, so a false page fails it too."""

import json
from pathlib import Path

import pytest
import yaml

from tests.brokers.process import run
from tests.telemetry.prometheus import promtool

# The first run downloads the programs.
pytestmark = pytest.mark.timeout(900)

RULES = Path(__file__).parents[2] / "compose/alerts.yml"

URGENT, BULK = 'source="payments", priority="urgent"', 'source="emails", priority="background"'
PAYMENTS = 'source="payments"'
# A series is one value a minute, in promtool's notation: `a+bxn` starts at a and adds b, n times.
HEALTHY = {
    ("connected", ""): "1+0x90",
    ("handler_level", URGENT): "0+0x90",
    ("handler_level", BULK): "0+0x90",
    ("offered_total", PAYMENTS): "0+1000x90",
    ("backlog_messages", PAYMENTS): "10+0x90",
    ("queue_age_seconds", PAYMENTS): "1+0x90",
    ("parked_total", f'{PAYMENTS}, reason="expired"'): "0+0x90",
    ("dropped_total", f'{PAYMENTS}, reason="expired"'): "0+0x90",
}
SHEDDING = {
    ("handler_level", URGENT): "2+0x90",
    ("handler_level", BULK): "2+0x90",
    ("handler_paused", f'{BULK}, reason="level"'): "1+0x90",
    ("queue_age_seconds", 'source="emails"'): "0+60x90",
    ("backlog_messages", 'source="emails"'): "0+1000x90",
    ("parked_total", f'{PAYMENTS}, reason="costly"'): "0+100x90",
}
BEHIND = {("queue_age_seconds", PAYMENTS): "600+0x90", ("backlog_messages", PAYMENTS): "9000+100x90"}
RETENTION = "dropped_total", f'{PAYMENTS}, reason="retention"'

# Each story: its series, the minute to look at, and what fires then.
STORIES = {
    "healthy": ({}, 80, []),
    "a brief overload": ({("handler_level", URGENT): "0+0x16 3 3 3 3"}, 20, []),
    "background work yields": (SHEDDING, 30, ["Protecting"]),
    "background work starves": (SHEDDING, 80, ["BackgroundWorkStarved"]),
    "urgent work falls behind": (SHEDDING | BEHIND, 30, ["ImportantWorkLate"]),
    "catching up": (BEHIND | {("backlog_messages", PAYMENTS): "90000-900x90"}, 30, []),
    "paused by hand": (BEHIND | {("handler_paused", f'{URGENT}, reason="operator"'): "1+0x90"}, 30, []),
    "an outage with lucky probes": (
        {("handler_paused", f'{URGENT}, reason="breaker"'): "1 1 1 1 0 " * 7},
        30,
        ["ImportantWorkPaused"],
    ),
    "retention": ({RETENTION: "0+0x25 7+0x30"}, 30, ["MessagesLost"]),
    "retention, found at start-up": ({RETENTION: "_x25 7+0x30"}, 30, ["MessagesLost"]),
    "retention, long ago": ({RETENTION: "7+0x90"}, 30, []),
    "deadlines": ({("dropped_total", f'{PAYMENTS}, reason="expired"'): "0+50x90"}, 30, ["MessagesExpiring"]),
    "a bad deploy": ({("parked_total", f'{PAYMENTS}, reason="invalid"'): "0+60x90"}, 30, ["MessagesParked"]),
    "a rare bad message": ({("parked_total", f'{PAYMENTS}, reason="invalid"'): "0+1x90"}, 30, []),
    "no such topic": (
        {("source_trouble", f'{PAYMENTS}, reason="missing_source"'): "1+0x90"},
        30,
        ["SourceTrouble"],
    ),
    "the broker is down": (
        {("connected", ""): "0+0x90", ("source_trouble", f'{PAYMENTS}, reason="disconnected"'): "1+0x90"},
        30,
        ["Disconnected"],
    ),
    "every worker is gone": ({("connected", ""): "1+0x10 stale"}, 30, ["NoWorkers"]),
}


@pytest.mark.parametrize("story", STORIES)
def test_what_fires(story, tmp_path):
    series, minute, alerts = STORIES[story]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": f'{{alertname="Tidegate{name}"}}', "value": 1} for name in alerts],
    }
    inputs = [
        {"series": f'tidegate_{name}{{group="billing", {labels}}}', "values": values.strip()}
        for (name, labels), values in (HEALTHY | series).items()
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    (tmp_path / "story.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    assert "SUCCESS" in run([promtool(), "test", "rules", tmp_path / "story.yml"])


def test_every_alert_has_a_story_and_a_line_in_the_docs():
    names = {
        rule["alert"] for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
    }
    assert names == {f"Tidegate{name}" for _, _, alerts in STORIES.values() for name in alerts}
    page = (RULES.parents[1] / "docs/metrics.md").read_text()
    assert [name for name in names if f"`{name}`" not in page] == []
