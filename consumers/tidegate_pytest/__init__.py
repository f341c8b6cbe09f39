"""Keeps a project's tests working beside Tidegate. It stands apart, so that pytest starts no slower."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    # Tidegate brings looptime, whose plugin fails every fixture unless pytest-asyncio is there too.
    if not config.pluginmanager.has_plugin("asyncio"):
        config.pluginmanager.set_blocked("looptime_plugin")
