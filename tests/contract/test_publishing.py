"""What `app.publish` refuses, alike on every adapter."""

import pytest

from tests.rigs import on
from tidegate import App
from tidegate.errors import ConfigError

from .support import Worker

pytestmark = on("memory", "kafka", "rabbitmq")


async def test_an_odd_header_name_is_refused_with_the_cause_and_nothing_is_sent(rig):
    worker = await Worker.start(rig, await rig.source())
    app, longest = App(rig.broker(), group=rig.group), "é" * 127 + "n"
    async with app.connected():
        for name, cause in [
            (7, "must be text, not int"),
            (b"tenant", "must be text, not bytes"),
            (None, "must be text, not NoneType"),
            ("", "is empty"),
            ("é" * 128, "has 256 bytes.*at most 255"),
            ("ten\udc80ant", r"ten\\udc80ant.*lone surrogate"),
        ]:
            with pytest.raises(ConfigError, match=cause) as raised:
                await app.publish(worker.source, b"refused", headers={"fine": 1, name: "hunter2"})
            assert "hunter2" not in str(raised.value)
        await app.publish(worker.source, b"sent", headers={longest: "value"})
    (message,) = await worker.received(1)
    assert (message.body, list(message.headers)) == (b"sent", [(longest, b"value")])
