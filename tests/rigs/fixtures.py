"""The `rig` fixture, which tests/conftest.py gives to every test."""

import importlib

import pytest

_RIGS = {
    "memory": ("memory", "MemoryRig"),
    "kafka": ("kafka", "KafkaRig"),
    "rabbitmq": ("rabbitmq", "RabbitMQRig"),
    "quorum": ("rabbitmq", "QuorumRig"),
}
KINDS = tuple(_RIGS)


def open_rig(kind, url):
    """A rig for `async with`, outside pytest or on a broker of your own. Imports only that kind's client."""
    module, name = _RIGS[kind]
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)(url)


def _parameters(kinds):
    return [pytest.param(kind, marks=[pytest.mark.rabbitmq] if kind == "quorum" else []) for kind in kinds]


def on(*kinds):
    """Run a test's `rig` on these kinds only: `@on("kafka", "quorum")`."""
    return pytest.mark.parametrize("rig_kind", _parameters(kinds))


@pytest.fixture(params=_parameters(KINDS))
def rig_kind(request):
    return request.param


@pytest.fixture
def rig_url(rig_kind, request):
    broker = _RIGS[rig_kind][0]
    return "memory://" if broker == "memory" else request.getfixturevalue(f"{broker}_url")


@pytest.fixture
async def rig(rig_kind, rig_url):
    async with open_rig(rig_kind, rig_url) as opened:
        yield opened
