"""Using an installed Tidegate from outside the checkout, as a user does."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.rigs import Record
from tests.rigs.waiting import eventually

ROOT = Path(__file__).parents[2]
CLIENTS = {"kafka": {"aiokafka", "pyroaring"}, "rabbitmq": {"aio_pika", "aiormq", "pika"}}
URLS = {"kafka": "kafka://user:hunter2@127.0.0.1:1", "rabbitmq": "amqp://user:hunter2@127.0.0.1:1"}
OTHER = {"kafka": "rabbitmq", "rabbitmq": "kafka"}


def environment(**more):
    ours = ("TIDEGATE_", "PYTHONPATH", "MYPYPATH")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | more


def call(*command, cwd, check=True, **variables):
    done = subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


async def check_billing(scripts, folder, rig):
    """Run the billing example on the rig's broker, and see that the other broker's client stays unloaded."""
    payments, emails = await rig.source(), await rig.source()
    text = (ROOT / "examples/billing.py").read_text()
    (folder / "billing.py").write_text(
        text.replace('"payments"', f'"{payments}"').replace('"emails"', f'"{emails}"')
    )
    charges = [json.dumps({"account": "a", "cents": cents}).encode() for cents in (100, -5)]
    await rig.produce(payments, [Record(body, headers=[("tenant", b"acme")]) for body in charges])
    settings = {"TIDEGATE_BROKER": rig.url, "TIDEGATE_GROUP": rig.group}
    # Verbose mode also lists what is imported by name, as adapters are.
    variables, log = environment(**settings, PYTHONVERBOSE="1"), folder / "log"
    with log.open("w") as errors:
        command = scripts / "tidegate", "run", "billing:app"
        worker = await asyncio.create_subprocess_exec(*command, cwd=folder, env=variables, stderr=errors)
    try:
        # The refused charge follows the good one in its key, so by then that one is done.
        await eventually(lambda: "parked 1 (rejected)" in log.read_text() or worker.returncode, timeout=90)
        assert worker.returncode is None, log.read_text()[-3000:]
        worker.terminate()
        assert await worker.wait() == 0
    finally:
        if worker.returncode is None:
            worker.kill()
            await worker.wait()
    assert await rig.unsettled(payments) == 0
    imported = set(re.findall(r"^import '(\w+)", log.read_text(), re.MULTILINE))
    assert f"tidegate_{rig.kind}" in imported
    assert CLIENTS[rig.kind] & imported
    assert not imported & {f"tidegate_{OTHER[rig.kind]}", *CLIENTS[OTHER[rig.kind]], "fastapi", "httpx"}


def check_missing_extra(scripts, folder, extra, **variables):
    target = f"{ROOT / 'examples/billing.py'}:app"
    done = call(
        scripts / "tidegate", "run", target, cwd=folder, check=False, TIDEGATE_BROKER=URLS[extra], **variables
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"its {extra!r} extra" in line
    assert "hunter2" not in line


def check_types(scripts, folder, *modules):
    """Strict mode reports a needless `type: ignore`, so the mistakes marked with one must be caught."""
    for module in (Path(__file__).with_name("typed_handlers.py"), *modules):
        (folder / module.name).write_text(module.read_text())
    mypy = Path(sys.executable).with_name("mypy")
    call(mypy, "--strict", "--python-executable", scripts / "python", ".", cwd=folder)
