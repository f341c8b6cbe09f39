"""`tidegate run`: each way to start it wrongly gives one clear line."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.brokers import free_port
from tests.rigs import on

APP = """
from tidegate import App
app = App(group="g")

@app.handler("in")
async def handle({parameters}): ...
"""


def run(folder, url, name="worker:app", parameters="body: bytes", prelude="", **variables):
    (folder / "worker.py").write_text(prelude + APP.format(parameters=parameters))
    env = os.environ | {"TIDEGATE_BROKER": url} | variables
    command = [sys.executable, "-m", "tidegate", "run", name]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=90)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1), result.stderr
    assert "hunter2" not in result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("rabbit://me:hunter2@127.0.0.1", {}, "must start with one of amqp://"),
        ("amqp://me:hunter2@127.0.0.1:port", {}, "must look like amqp://"),
        (f"amqp://me:hunter2@127.0.0.1:{free_port()}", {}, "127.0.0.1"),
        (f"kafka://127.0.0.1:{free_port()}", {}, "127.0.0.1"),
        ("kafka://127.0.0.1:1", {"prelude": "import sys; sys.modules['aiokafka'] = None"}, "'kafka' extra"),
        ("memory://", {"TIDEGATE_GRASE": "1"}, "did you mean 'grace'"),
        ("memory://", {"parameters": "body: bytes, db"}, "nothing can be passed for 'db'"),
        ("memory://", {"name": "absent:app"}, "no module 'absent'"),
        ("memory://", {"name": "worker.py:handle"}, "try worker:app"),
        ("memory://", {"name": "absent/worker.py"}, "no module 'worker' in"),
    ],
    ids=[
        *("scheme", "port", "no rabbitmq", "no kafka", "extra"),
        *("setting", "signature", "module", "attribute", "folder"),
    ],
)
def test_a_mistake_gives_one_line(tmp_path, url, options, message):
    assert message in run(tmp_path, url, **options)


def test_a_file_that_has_the_name_of_a_loaded_module_says_so(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/queue.py").write_text(APP.format(parameters="body: bytes"))
    assert "Rename" in run(tmp_path, "memory://", "src/queue.py")


def test_a_file_named_like_a_library_does_not_replace_it(tmp_path):
    (tmp_path / "worker.py").write_text(APP.format(parameters="body: bytes"))
    for name in ("queue", "statistics", "tenacity"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    # Not `python -m`, which itself puts the folder first on the import path.
    command = [Path(sys.executable).with_name("tidegate"), "check", "worker"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"TIDEGATE_BROKER": "memory://"}, check=True)


def test_a_missing_extra_gives_one_line_when_every_import_is_lazy(tmp_path):
    prelude = "import sys; sys.modules['pyroaring'] = None"
    url = f"kafka://127.0.0.1:{free_port()}"
    assert "'kafka' extra" in run(tmp_path, url, prelude=prelude, PYTHON_LAZY_IMPORTS="all")


def test_a_wrong_password_gives_one_line(tmp_path, rabbitmq_url):
    url = f"amqp://guest:hunter2@{rabbitmq_url.rpartition('@')[2]}"
    assert "password" in run(tmp_path, url)


STUCK = """
import asyncio, atexit, contextlib, logging.handlers, threading, time
from tidegate import App

app = App("memory://", group="g", grace=0.1)
logging.root.addHandler(logging.handlers.MemoryHandler(100, 100, logging.FileHandler("log")))
atexit.register(print, "at exit")

@app.lifespan
async def feed():
    await app.publish("in", b"")
    yield
    {closing}

async def deaf():
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(600)

@app.handler("in")
async def handle(body: bytes):
    print("started", flush=True)
    await {call}
"""


@pytest.mark.parametrize(
    ("call", "closing", "code", "logged"),
    [
        ("asyncio.to_thread(time.sleep, 600)", "", 0, "has not ended"),
        ("deaf()", "", 0, "has not ended"),
        ("asyncio.to_thread(time.sleep, 600)", "raise OSError", 1, "OSError at worker.py"),
        # No stack of this size can be had, so starting a thread fails as it does at a limit.
        ("asyncio.to_thread(time.sleep, 600)", "threading.stack_size(1 << 60)", 0, "has not ended"),
    ],
    ids=["thread", "task", "failed", "no thread left"],
)
def test_a_stuck_call_does_not_keep_the_process_alive(tmp_path, call, closing, code, logged):
    (tmp_path / "worker.py").write_text(STUCK.format(call=call, closing=closing))
    command = [sys.executable, "-m", "tidegate", "run", "worker"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "started\n"
            process.terminate()
            assert process.wait(20) == code
        finally:
            process.kill()
        assert process.stdout.read() == "at exit\n"
    assert logged in (tmp_path / "log").read_text()


STUCK_REPLAY = """
import asyncio, os, signal, time
import tidegate.cli.exiting
from tidegate import App

tidegate.cli.exiting._LINGER = 0.1
app = App(grace=0.1)

def hang():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)

@app.handler({source!r})
async def handle(body: bytes):
    await asyncio.to_thread(hang)
"""


@on("rabbitmq")
async def test_a_stuck_call_does_not_keep_a_replay_alive(tmp_path, rig):
    source, backlog = await rig.source(), await rig.source()
    await rig.produce(backlog, [b""])
    (tmp_path / "worker.py").write_text(STUCK_REPLAY.format(source=source))
    env = os.environ | {"TIDEGATE_BROKER": rig.url, "TIDEGATE_GROUP": rig.group}
    command = [sys.executable, "-m", "tidegate", "replay", "worker", source, "--queue", backlog, "--json"]
    result = await asyncio.to_thread(
        subprocess.run, command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=30
    )
    assert (result.returncode, json.loads(result.stdout)["remaining"]) == (130, 1)
    assert "has not ended" in result.stderr and "failed" not in result.stderr


BRIEF = """
import asyncio
from tidegate import App

app = App("memory://", group="g")

@app.lifespan
async def feed():
    await app.publish("in", b"")
    yield

@app.handler("in")
async def handle(body: bytes):
    try:
        await work()
    finally:
        app.stop()

async def work(): ...
"""


def run_briefly(folder, code="", redirections=""):
    """A worker that stops after one message. `code` may replace its `work`."""
    (folder / "worker.py").write_text(BRIEF + code)
    command = ["sh", "-c", f'exec "$0" -m tidegate run worker {redirections}', sys.executable]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=30, check=True)


def test_a_worker_whose_standard_streams_are_closed_exits_cleanly(tmp_path):
    run_briefly(tmp_path, redirections="<&- >&- 2>&-")


OWN_LOGGING = """
import logging.config
from tidegate import Park

logging.getLogger("tidegate").setLevel("WARNING")
logging.config.dictConfig({
    "version": 1,
    "handlers": {"out": {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"}},
    "root": {"handlers": ["out"]},
})

async def work():
    raise Park
"""


def test_a_worker_logs_through_the_apps_own_configuration(tmp_path):
    result = run_briefly(tmp_path, OWN_LOGGING)
    (line,) = result.stdout.splitlines()
    assert "parked 1" in line and not result.stderr


FORKING = """
import multiprocessing, time

def child(ready):
    ready.set()
    time.sleep(20)

async def work():
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    process = context.Process(target=child, args=[ready])
    process.start()
    ready.wait()
    process.terminate()
    process.join()
    print(process.exitcode)
"""


def test_a_handlers_forked_child_can_be_terminated(tmp_path):
    assert run_briefly(tmp_path, FORKING).stdout == "-15\n"


def test_a_handler_that_cancels_every_other_task_ends_the_worker_with_one_error(tmp_path):
    work = "async def work():\n    for task in asyncio.all_tasks() - {asyncio.current_task()}: task.cancel()"
    with pytest.raises(subprocess.CalledProcessError) as caught:
        run_briefly(tmp_path, work)
    assert caught.value.stderr.splitlines()[1].startswith("Error: Something cancelled")


def error_of(folder, script):
    """All that a shell script says, in which `tidegate` runs with buffered output and fails."""
    (folder / "worker.py").write_text(APP.format(parameters="body: bytes"))
    env = os.environ | {"TIDEGATE_BROKER": "memory://", "PYTHONUNBUFFERED": ""}
    command = ["sh", "-c", f'tidegate() {{ "$0" -m tidegate "$@"; }}; {script}', sys.executable]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1
    return result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("arguments", ["--help", "check worker --json"])
def test_a_full_disk_gives_one_line(tmp_path, arguments):
    said = error_of(tmp_path, f"tidegate {arguments} >/dev/full")
    assert said == "Error: Cannot write the output: No space left on device\n"


def test_a_deleted_directory_gives_one_line(tmp_path):
    said = error_of(tmp_path, "mkdir gone; cd gone; rmdir ../gone; tidegate run worker")
    assert said == "Error: The current directory has been deleted: change to the app's\n"
