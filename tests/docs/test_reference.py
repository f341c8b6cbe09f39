"""The reference tables say what the code does."""

import inspect
import re

import pytest

from tidegate import App, Context, Level, Router
from tidegate.asgi import Gate
from tidegate.overload.policy import Row, policy_table
from tidegate.overload.thresholds import Thresholds
from tidegate.settings import DependencySettings, Settings, SourceSettings, TenantSettings, load_settings

from .pages import ROOT

SECTIONS = {"sources", "dependencies", "tenants", "policy", "signals"}


def table(page, heading):
    """The rows of the first table under a heading, as lists of cells."""
    section = (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2]
    rows = re.search(r"^\|---.*\n((?:\|.*\n)+)", section, re.MULTILINE)[1]
    return [[cell.strip().replace("`", "") for cell in row.split("|")[1:-1]] for row in rows.splitlines()]


def keys(page, heading):
    return {key for row in table(page, heading) for key in row[0].split(", ")}


@pytest.mark.parametrize(
    ("heading", "schema"),
    [
        ("General", Settings),
        ("Sources", SourceSettings),
        ("Dependencies", DependencySettings),
        ("Tenants", TenantSettings),
    ],
)
def test_every_setting_is_listed_with_its_default(heading, schema):
    listed = {
        key: None if default == "none" else default for key, default, _ in table("settings.md", heading)
    }
    assert set(listed) == set(schema.model_fields) - SECTIONS
    assert schema.check(listed, heading).model_dump() == schema().model_dump()


def test_the_policy_table_is_the_default_one():
    rows = table("settings.md", "Policy")
    assert {row[0] for row in rows} == set(Row.model_fields)
    listed = [Row.check({row[0]: row[1 + level] for row in rows}, "Policy") for level in Level]
    assert [row.model_dump() for row in listed] == [row.model_dump() for row in policy_table({})]


def test_every_threshold_is_listed():
    assert keys("settings.md", "Signals") == set(Thresholds.model_fields)


def test_the_sample_variables_are_understood(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    values = ["memory://", "high", "5/s", "2", "pause"]
    for (_, variable), value in zip(table("settings.md", "Variable names"), values, strict=True):
        monkeypatch.setenv(variable, value)
    found = load_settings(Settings())
    assert (found.sources["payments_eu"].priority, found.dependencies["psp"].rate) == ("high", 5)
    assert (found.broker.get_secret_value(), found.policy[Level.DEGRADED].default) == ("memory://", "pause")
    assert found.tenants["*"].weight == 2


@pytest.mark.parametrize(
    ("page", "heading", "function"),
    [
        ("handlers.md", "Options", Router.handler),
        ("dependencies.md", "Dependencies", App.dependency),
        ("web.md", "Web services", Gate),
        ("web.md", "Routes", Gate.route),
    ],
)
def test_every_option_is_listed(page, heading, function):
    parameters = inspect.signature(function).parameters.values()
    assert keys(page, heading) == {one.name for one in parameters if one.kind is one.KEYWORD_ONLY}


def test_every_attribute_of_the_context_is_listed():
    assert keys("handlers.md", "Context") == {name for name in vars(Context) if not name.startswith("_")}
