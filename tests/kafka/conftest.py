import pytest

from tests.rigs import open_rig


@pytest.fixture
async def rig(kafka_url):
    async with open_rig("kafka", kafka_url) as opened:
        yield opened
