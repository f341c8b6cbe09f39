import pytest

from tidegate import App
from tidegate_memory import Memory


@pytest.fixture
def memory():
    return Memory()


@pytest.fixture
def app(memory):
    return App(memory, group="g", grace=0)
