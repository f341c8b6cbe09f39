import pytest

from tidegate import App
from tidegate.asgi import Gate


@pytest.fixture
def app():
    app = App("memory://", group="test")

    @app.handler("unused")
    async def unused(body: bytes): ...

    return app


@pytest.fixture
def gate(app):
    return Gate(app)
