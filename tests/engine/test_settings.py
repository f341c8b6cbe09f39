"""The three layers of settings, and their errors."""

import os
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tidegate import App, ConfigError, Level
from tidegate.cli.loading import load_app
from tidegate.testing import Harness


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "tidegate.toml"


@pytest.fixture
def app():
    app = App("memory://", group="code", grace=1)

    @app.handler("Pay.EU", priority="urgent", timeout="9s", max_concurrency=7, uses=app.dependency("psp"))
    async def pay(body: bytes): ...

    return app


async def test_the_file_wins_over_code_and_the_environment_over_both(app, file, monkeypatch):
    text = 'Group = "file"\ngrace = "2 s"\n[sources."Pay.EU"]\npriority = "High"\ntimeout = 4\n'
    file.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    monkeypatch.setenv("TIDEGATE_GROUP", " env\r")
    monkeypatch.setenv("TIDEGATE_SOURCES__PAY_EU__TIMEOUT", "3s")
    monkeypatch.setenv("TIDEGATE_DEPENDENCIES__PSP__RATE", "120/min")
    monkeypatch.setenv("TIDEGATE_SERVICE_HOST", "set by Kubernetes")
    async with Harness(app) as harness:
        (route,) = harness.engine.routes
        assert (route.settings.priority, route.settings.timeout, route.own.limit) == ("high", 3, 7)
        assert (app.settings.group, app.settings.grace, route.bulkheads[0].settings.rate) == ("env", 2, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grase = 1", "tidegate.toml: unknown setting 'grase' .did you mean 'grace'"),
        ('[sources."Pay.EU"]\npriorty = "high"', "unknown setting 'priorty'"),
        ('[sources."Pay.UE"]\npriority = "high"', "matches nothing.*did you mean 'Pay.EU'"),
        ("[dependencies.pps]\nrate = 1", "matches nothing"),
        ("[tenants.acme]\nweight = 0", "tenants.acme.weight"),
        ('[policy.bad]\nurgent = "run"', "A level is one of"),
        ("[signals.loop_lag]\nelevatd = 1", "did you mean 'elevated'"),
        ('[sources."Pay.EU"]\nmax_concurrency = true', "max_concurrency: expected a number"),
        ('buffer_bytes = "1,024 KB"', "buffer_bytes: expected a size"),
        ('buffer_bytes = "1,5GB"', "buffer_bytes: expected a size"),
        ('buffer_bytes = "10 000 000"', "buffer_bytes: expected a size"),
        ('buffer_bytes = "64 * 1024"', "buffer_bytes: expected a size"),
        ('metrics = "here"', "HOST:PORT"),
        ('metrics = "http://127.0.0.1:9464"', "HOST:PORT"),
        pytest.param(f"grace = {'9' * 400}", "grace: expected a duration", id="over a float"),
        pytest.param(f"grace = {'9' * 5000}", "not valid TOML", id="over an int"),
        ('broker = "amqp://u:hunter2@h', "not valid TOML"),
        ('broker = ["amqp://u:hunter2@h"]', "broker"),
        ('brokr = "amqp://u:hunter2@h"', "brokr"),
    ],
)
def test_a_mistake_is_named_and_no_value_is_shown(app, file, text, message):
    file.write_text(text)
    with pytest.raises(ConfigError, match=message) as error:
        app.check()
    assert "hunter2" not in str(error.value)


def test_a_mistyped_variable_or_a_missing_file_is_named(app, file, monkeypatch):
    with pytest.raises(ConfigError, match=r"Cannot read absent\.toml"):
        app.configure("absent.toml")
    monkeypatch.setenv("TIDEGATE_BROKR", "memory://")
    with pytest.raises(ConfigError, match="TIDEGATE_BROKR: unknown setting"):
        app.configure()


def test_an_oversized_file_is_refused_though_it_tells_no_size(app, file):
    def write():
        with suppress(BrokenPipeError):
            file.write_text("#" * (9 << 20))

    os.mkfifo(file)
    threading.Thread(target=write, daemon=True).start()
    with pytest.raises(ConfigError, match="larger than 8 MiB"):
        app.configure()


@pytest.mark.parametrize(("value", "grace"), [("own.toml\r", 7), (" ", 1)])
def test_the_variable_that_names_the_file_is_trimmed_like_the_others(app, file, monkeypatch, value, grace):
    file.with_name("own.toml").write_text("grace = 7")
    monkeypatch.setenv("TIDEGATE_CONFIG", value)
    assert app.settings.grace == grace


def test_thresholds_are_spelled_as_freely_as_other_keys(app, file):
    file.write_text('[signals.loop_lag]\nCritical = "off"\nstable-for = "1s"')
    assert app.settings.signals["loop_lag"].model_fields_set == {"critical", "stable_for"}


def test_a_signal_names_its_bad_period(app):
    with pytest.raises(ConfigError, match="Signal 'pool': every: expected a duration"):
        app.signal("pool", lambda: 0, every="often")


def test_overrides_win_key_by_key(app, file):
    file.write_text("[tenants.acme]\nweight = 3\nrate = 5\n[tenants.other]\nweight = 4")
    app.configure(tenants={"acme": {"weight": 2}})
    tenants = app.configure(tenants={"new": {"weight": 9}}).tenants
    assert {name: (one.weight, one.rate) for name, one in tenants.items()} == {
        "acme": (3, 5),
        "other": (4, None),
        "new": (9, None),
    }
    acme = app.configure(tenants={"acme": {"weight": 2}}).tenants["acme"]
    assert (acme.weight, acme.rate) == (2, 5)


def test_a_command_keeps_what_the_module_configured(app, file, monkeypatch):
    file.with_name("own.toml").write_text("buffer_messages = 7")
    app.configure("own.toml", grace=3, metrics=1)
    monkeypatch.setitem(sys.modules, "configured", SimpleNamespace(app=app))
    monkeypatch.setattr(sys, "path", sys.path[:])
    settings = load_app("configured", metrics="2").settings
    assert (settings.buffer_messages, settings.grace, settings.metrics[1]) == (7, 3, 2)


@pytest.mark.parametrize("signal", ["loop_lag", "own"])
def test_thresholds_must_be_in_order_with_those_left_as_they_were(app, file, signal):
    app.signal("own", lambda: 0, degraded=0.5)
    file.write_text(f'[signals.{signal}]\nelevated = "1s"')
    with pytest.raises(ConfigError, match=rf"signals.{signal}: elevated \(1\) must not be above degraded"):
        app.check()


def test_a_percentage_without_its_sign_is_refused(app, file):
    file.write_text("[signals.memory]\ncritical = 99")
    with pytest.raises(ConfigError, match=r"signals.memory: a share never reaches 99. Write '99%'"):
        app.check()


async def test_a_variable_beats_the_file_for_a_signal_with_a_dash(app, file, monkeypatch):
    file.write_text("[signals.db-pool]\ndegraded = 100")
    monkeypatch.setenv("TIDEGATE_SIGNALS__DB_POOL__DEGRADED", "5")
    app.signal("db-pool", lambda: 10, degraded=50)
    async with Harness(app) as harness:
        await harness.advance(1)
        assert app.level == Level.DEGRADED


async def test_a_signal_takes_its_dependency_by_name(app, file):
    with pytest.raises(ConfigError, match="no dependency 'pps'"):
        app.signal("pool", lambda: 10, dependency="pps", degraded=5)
    app.signal("pool", lambda: 10, dependency="psp", degraded=5)
    async with Harness(app) as harness:
        await harness.advance(1)
        assert (app.level, app.governor().level(())) == (Level.DEGRADED, Level.NORMAL)


@pytest.mark.parametrize(("typed", "size"), [("64MiB", 64 << 20), ("1.5 gb", 1.5e9), ("4096", 4096)])
def test_a_size_has_a_unit_or_is_bytes(app, file, monkeypatch, typed, size):
    monkeypatch.setenv("TIDEGATE_BUFFER_BYTES", typed)
    assert app.settings.buffer_bytes == size


async def test_a_variable_reaches_any_name(app, file, monkeypatch):
    @app.handler("shop--orders_")
    async def order(body: bytes): ...

    monkeypatch.setenv("TIDEGATE_SOURCES__SHOP__ORDERS___PRIORITY", "optional")
    monkeypatch.setenv("TIDEGATE_TENANTS_____WEIGHT", "2")
    async with Harness(app) as harness:
        assert [route.settings.priority for route in harness.engine.routes] == ["urgent", "optional"]
    assert app.settings.tenants["*"].weight == 2


async def test_a_private_dependency_limits_every_handler_of_its_name(file):
    file.write_text('[dependencies."handler:handle"]\nmax_concurrency = 2\n[sources.c]\nmax_concurrency = 5')
    app = App("memory://", group="code")
    for source, limit in ("a", None), ("b", None), ("c", None), ("d", 9):

        @app.handler(source, max_concurrency=limit)
        async def handle(body: bytes): ...

    async with Harness(app) as harness:
        limits = [one.settings.max_concurrency for one in harness.engine.governor.bulkheads.values()]
    assert limits == [2, 2, 5, 2]
