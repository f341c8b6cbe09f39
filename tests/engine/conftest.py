import pytest

from tidegate import App


@pytest.fixture
def app():
    return App("memory://", group="test")
