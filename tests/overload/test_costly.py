import asyncio
import os
import sys
from contextlib import asynccontextmanager

import pytest

from tests.rigs import Record, eventually, on


@pytest.mark.soak
@on("kafka", "rabbitmq", "quorum")
@pytest.mark.parametrize("ordered", [False, True])
async def test_costly_messages_wait_out_an_overload_and_a_kill(rig, tmp_path, ordered):
    source, ledger = await rig.source(), tmp_path / "handled"
    ledger.touch()
    (tmp_path / "busy").touch()
    settings = {"TIDEGATE_BROKER": rig.url, "TIDEGATE_GROUP": rig.group}
    settings |= {"FOLDER": str(tmp_path), "SOURCE": source, "ORDERED": "1" * ordered}

    def handled():
        return list(dict.fromkeys(ledger.read_text().split()))

    @asynccontextmanager
    async def worker():
        command = (sys.executable, "-m", "tidegate", "run", "tests.overload.costly_worker:app")
        process = await asyncio.create_subprocess_exec(*command, env=os.environ | settings)
        try:
            yield
        finally:
            process.kill()
            await process.wait()

    async def send(*bodies):
        """A body's first letter is its key."""
        await rig.produce(source, [Record(body, headers=[("key", body[:1])]) for body in bodies])

    cheap = {"b1"} if ordered else {"a2", "b1"}
    async with worker():
        await send(b"a1".ljust(5000), b"a2", b"b1")
        await eventually(lambda: cheap <= set(handled()), "the cheap messages")
    async with worker():
        await send(b"b2")
        await eventually(lambda: "b2" in handled(), "a cheap message after the kill")
        assert set(handled()) == cheap | {"b2"}
        (tmp_path / "busy").unlink()
        await eventually(lambda: len(handled()) == 4, "the costly message")
    assert handled()[-2:] == (["a1", "a2"] if ordered else ["b2", "a1"])
