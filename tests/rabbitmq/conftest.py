import pytest

from tests.brokers import NativeRabbitMQ
from tests.rigs.fixtures import open_rig


@pytest.fixture(scope="module")
def server():
    """A broker that the module's tests may stall, damage or put under an alarm."""
    with NativeRabbitMQ() as broker:
        yield broker


@pytest.fixture
async def own(server):
    async with open_rig("quorum", server.url) as rig:
        yield rig
