import json
import re
from xml.etree import ElementTree

import pytest
import typer
from typer.testing import CliRunner

from tidegate import TidegateError
from tidegate.cli.simulate import simulate
from tidegate.simulation.scenario import built_in, load_scenario

OWN = """
description = "<script>alert(1)</script> \\u001b[31m"
duration = "12s"
[dependencies.db]
workers = 4
[dependencies.mail]
[sources.orders]
uses = "db"
backlog = 10_000
[sources.letters]
uses = "mail"
"""
RAMP_DOWN = "[[changes]]\nat = 2\nover = 10\nsources.orders.rate = 0"


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.toml").write_text(OWN, encoding="utf-8-sig", newline="\r\n")
    cli = typer.Typer()
    cli.command()(simulate)
    return lambda *words: CliRunner().invoke(cli, words, catch_exceptions=False)


def test_with_no_name_it_lists_the_scenarios(command):
    assert list(json.loads(command("--json").stdout)) == built_in()
    assert "60 workers to 3" in command().stdout


def test_a_summary_and_a_report_show_the_users_text_as_text(command, tmp_path):
    printed = command("own.toml", "--report", "out.html").stdout
    assert re.search(r"db +0-12 s +80/s +\d+%", printed)
    assert "\x1b" not in printed
    page = (tmp_path / "out.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "\x1b" not in page
    images = [ElementTree.fromstring(image) for image in re.findall("<svg.*?</svg>", page, re.DOTALL)]
    assert [len(image.findall("{*}g")) for image in images] == [4, 4, 2]


def test_the_users_settings_apply_and_their_broker_and_port_stay_untouched(command, tmp_path):
    (tmp_path / "real.toml").write_text(
        'broker = "unknown://"\n[dependencies.db]\nmax_concurrency = 2\n[sources.other]\npriority = "high"'
    )
    data = json.loads(command("own.toml", "--config", "real.toml", "--json").stdout)
    (phase,) = data["dependencies"]["db"]["phases"]
    assert phase["limit"] == 2
    assert 0.4 < phase["share"] < 0.55
    assert data["ignored"] == ["sources.other"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (OWN.replace("workers", "wrokers"), "did you mean 'workers'"),
        (OWN.replace("workers = 4", "workers = 0"), "dependencies.db.workers"),
        (OWN.replace('uses = "db"', ""), "'orders' needs `uses`"),
        (OWN.replace('uses = "db"', 'uses = "dbs"'), "no dependency 'dbs'"),
        (OWN + "[[changes]]\nat = 20", "changes must be in order"),
        (OWN + "[[changes]]\nat = 5\nsources.orders.backlog = 1", "only the `rate`"),
        (OWN + 'rate = "1e9/s"', "shorten `duration`"),
        (OWN + "[[changes]]\nat = 1\nsources.orders.rate = 5e6\n" + RAMP_DOWN, "shorten `duration`"),
        ("[", "not valid TOML"),
        ("", "dependencies: Field required"),
    ],
)
def test_a_bad_scenario_gets_one_clear_error(command, tmp_path, text, problem):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(TidegateError, match=re.escape(problem)):
        command("bad.toml")


@pytest.mark.parametrize("zero", ["0", '"0"', '"0/s"', '"0.0 per minute"'])
def test_traffic_can_stop(tmp_path, zero):
    (tmp_path / "own.toml").write_text(f"{OWN}rate = {zero}")
    assert load_scenario(str(tmp_path / "own.toml")).sources["letters"].rate == 0


def test_the_shortest_service_time_is_allowed(tmp_path):
    (tmp_path / "own.toml").write_text(OWN.replace("workers = 4", 'service = "10us"'))
    assert load_scenario(str(tmp_path / "own.toml")).dependencies["db"].service == pytest.approx(1e-5)


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["stedy"], "did you mean 'steady'"),
        (["gone.toml"], "Cannot read gone.toml"),
        (["tiny", "--report", "nowhere/out.html"], "no folder nowhere"),
    ],
)
def test_bad_arguments(command, words, problem):
    with pytest.raises(TidegateError, match=problem):
        command(*words)


def test_a_capacity_of_under_one_a_second_is_not_shown_as_none(command, tmp_path):
    slow = '[dependencies.render]\nworkers = 2\nservice = "5s"\ntimeout = "1m"\n[sources.films]\nbacklog = 50'
    (tmp_path / "slow.toml").write_text(slow)
    assert re.search(r"render +0-60 s +0\.4/s", command("slow.toml").stdout)
