"""The harness refuses what would make a test pass for the wrong reason."""

import pytest

from tidegate import TidegateError
from tidegate.testing import Harness


@pytest.fixture(autouse=True)
def handler(app):
    @app.handler("orders")
    async def handle(body: bytes): ...


async def test_pending_refuses_a_source_that_no_handler_reads(app):
    async with Harness(app) as harness:
        with pytest.raises(TidegateError, match="No handler reads 'ordres'"):
            harness.pending("ordres")


async def test_it_never_consumes_from_the_apps_own_connection(app):
    async with app.connected():
        with pytest.raises(TidegateError, match="connected to another broker"):
            async with Harness(app):
                pass
