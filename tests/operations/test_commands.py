"""The commands, as an operator runs them."""

import asyncio
import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from tests.operations.support import numbered
from tests.rigs import Record, eventually, on
from tidegate import TidegateError
from tidegate.cli import cli
from tidegate.text import inert

APP = "tests.operations.shop"
START_WITHIN = 90
HOSTILE = "\x1b]0;owned\x07\x9b2J[bold red]x[/oops] :smile: \u202e"
SHOWN = r"\x1b]0;owned\x07\x9b2J[bold red]x[/oops] :smile: \u202e"


class Shop:
    """Short commands run in a thread of this process, to save starting Python for each."""

    def __init__(self, rig, monkeypatch, folder):
        self.rig, self.source, self._handled = rig, rig.name(), folder / "handled"
        self._handled.touch()
        self._processes = []
        monkeypatch.setenv("TIDEGATE_BROKER", rig.url)
        monkeypatch.setenv("TIDEGATE_GROUP", rig.group)
        monkeypatch.setenv("SHOP", f"{self.source} {self._handled}")
        monkeypatch.setattr(sys, "path", sys.path[:])

    def handled(self):
        return self._handled.read_bytes().split()

    async def __call__(self, command, *arguments):
        sys.modules.pop(APP, None)
        run = [*command.split(), APP, *arguments]
        result = await asyncio.to_thread(CliRunner().invoke, cli, run, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    async def spawn(self, command, *arguments, **options):
        run = [sys.executable, "-m", "tidegate", *command.split(), APP, *arguments]
        self._processes.append(await asyncio.create_subprocess_exec(*run, **options))
        return self._processes[-1]

    async def on_terminal(self, command, *arguments, until, answer):
        """Types `answer` once `until` has been shown. Returns the exit code and all that was shown."""
        ours, theirs = pty.openpty()
        os.set_blocking(ours, False)
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "LINES": "50"}
        process = await self.spawn(
            command, *arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
        )
        shown = bytearray()

        def read():
            with suppress(BlockingIOError):
                shown.extend(os.read(ours, 1 << 16))
            return shown

        try:
            await eventually(lambda: until.encode() in read(), lambda: f"{until!r} in {shown}", START_WITHIN)
            os.write(ours, answer) if isinstance(answer, bytes) else process.send_signal(answer)
            await eventually(lambda: read() and process.returncode is not None, "the command's end")
            return process.returncode, read().decode()
        finally:
            os.close(ours)
            os.close(theirs)

    async def close(self):
        for process in self._processes:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


@pytest.fixture
async def shop(rig, monkeypatch, tmp_path):
    shop = Shop(rig, monkeypatch, tmp_path)
    yield shop
    await shop.close()


@given(st.text())
def test_any_text_is_made_printable(text):
    assert inert(text).isprintable()
    assert inert(text) == text or not text.isprintable()


def test_help_imports_nothing_heavy():
    code = "import sys, tidegate.cli; print(*{'pydantic', 'rich', 'asyncio'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_help_brackets_an_optional_argument_once():
    assert "[OPTIONS] [SCENARIO]\n" in CliRunner().invoke(cli, ["simulate", "--help"]).output


@pytest.mark.parametrize(
    ("command", "option"), [("parked purge", "--contains"), ("pause", "--tenant"), ("replay", "--since")]
)
def test_a_repeated_option_is_refused(command, option):
    result = CliRunner().invoke(cli, [*command.split(), "absent", "orders", option, "1h", f"{option}=2h"])
    assert (result.exit_code, f"{option} can be given only once" in result.stderr) == (2, True)


def test_an_error_is_one_line_and_a_non_zero_exit():
    environment = os.environ | {"SHOP": "orders -", "TIDEGATE_BROKER": "memory://", "TIDEGATE_GROUP": "g"}
    run = [sys.executable, "-m", "tidegate", "pause", APP, "orders"]
    result = subprocess.run(run, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines()[1:] == [
        "Error: A memory:// broker lives inside one process, where no command can reach it"
    ]


@on("kafka", "rabbitmq")
async def test_check_lists_what_is_missing_and_creates_nothing(rig, shop):
    with pytest.raises(TidegateError, match="1 problem"):
        await shop("check")
    await rig.source(name=shop.source)
    parking = f"{shop.source}.{rig.group}.parked"
    assert parking in [each["name"] for each in (await shop("check", "--json"))["to_create"]]
    with pytest.raises(TidegateError, match="problems"):
        await shop("check", "--strict")
    assert not await rig.exists(parking)


@on("rabbitmq")
async def test_an_interrupted_redrive_says_what_is_left_of_its_limit(rig, shop):
    source = await rig.source(name=shop.source)
    await rig.produce(source, [*[b"bad"] * 20, b"1"])
    await shop.spawn("run")
    await eventually(shop.handled, "the worker", START_WITHIN)

    async def all_parked():
        return (await shop("parked purge", source, "--dry-run", "--json"))["matched"] == 20

    await eventually(all_parked, "the parking")
    options = "--limit", "10", "--rate", "1/h", "--yes"
    code, shown = await shop.on_terminal(
        "parked redrive", source, *options, until="1/10", answer=signal.SIGINT
    )
    assert (code, "Run it again with --limit 9 to go on" in shown) == (130, True)


@on("rabbitmq")
async def test_a_listing_ends_quietly_when_its_reader_does(rig, shop):
    source = await rig.source(name=shop.source)
    await rig.produce(source, [*[b"bad"] * 1001, b"1"])
    await shop.spawn("run")
    await eventually(shop.handled, "the worker", START_WITHIN)

    async def all_parked():
        return (await shop("parked purge", source, "--dry-run", "--json"))["matched"] == 1001

    await eventually(all_parked, "the parking")

    lines = (await shop("parked list", source, "--limit", "2000")).splitlines()
    assert (lines[0].split(), lines[1].split()[-3:], lines[-1]) == (
        ["ID", "PARKED", "REASON", "ATTEMPTS", "ERROR"],
        ["rejected", "0", "bad"],
        "1,001 parked messages.",
    )
    assert lines[0].index("REASON") == lines[1].index("rejected")

    for command, *options in [["parked list"], ["parked list", "--json"], ["parked show"]]:
        reader, writer = os.pipe()
        os.close(reader)
        process = await shop.spawn(
            command, source, "--limit", "2000", *options, stdout=writer, stderr=subprocess.PIPE
        )
        os.close(writer)
        assert await process.stderr.read() == b"The shop is loading\n"


@on("kafka", "rabbitmq")
async def test_an_incident_from_pause_to_purge(rig, shop):
    source = await rig.source(name=shop.source)
    hostile = [("tenant", HOSTILE.encode())]
    await rig.produce(source, [Record(b"bad " + HOSTILE.encode(), headers=hostile), b"bad \xff", b"1"])
    await shop.spawn("run")
    await eventually(shop.handled, "the worker", START_WITHIN)

    assert "1 worker obeyed" in await shop("pause", source, "--tenant", HOSTILE, "--for", "1h")
    await rig.produce(source, [Record(b"2", headers=hostile), b"3"])
    await eventually(lambda: b"3" in shop.handled(), "the other tenant")
    assert (await shop("why", source, "--json"))["reason"] == "operator"
    (worker,) = (await shop("top", "--json"))["workers"]
    assert worker["status"]["sources"][0]["held"] == 1
    code, screen = await shop.on_terminal("top", until="held back (operator)", answer=signal.SIGINT)
    assert (code, SHOWN in screen, "\x07" in screen) == (0, True, False)
    assert "Lifted: pause tenant" in await shop("resume", f" {source}", "--tenant", f"{HOSTILE}\r")
    await eventually(lambda: b"2" in shop.handled(), "the resumed tenant")

    for command, *options in [
        ["parked list"],
        ["parked list", "--by", "error"],
        ["parked show", "--limit", "2"],
    ]:
        shown = await shop(command, source, *options)
        assert SHOWN in shown and shown.replace("\n", "").isprintable()
    (binary,) = await shop("parked show", source, "--contains", "bad \udcff", "--json")
    assert binary["body_base64"] == "YmFkIP8="
    with pytest.raises(TidegateError, match="add --yes"):
        await shop("parked redrive", source)
    with pytest.raises(TidegateError, match="add --yes"):
        await shop("parked purge", source)
    assert await shop("parked purge", source, "--dry-run") == "2 messages would be purged.\n"
    code, screen = await shop.on_terminal(
        "parked purge", source, "--id", binary["id"], until="?", answer=b"y\n"
    )
    assert (code, "1 message purged" in screen) == (0, True)
    assert await shop("parked redrive", source, "--yes") == "1 message redriven.\n"


@on("kafka", "rabbitmq")
async def test_a_killed_replay_resumes_by_name(rig, shop):
    source = await rig.source(name=shop.source)
    span = ["--offsets", "0:100-399"] if rig.partitioned else ["--queue", await rig.source()]
    await rig.produce(*((source, numbered(500)) if rig.partitioned else (span[1], numbered(300, 100))))
    assert (await shop("replay", source, *span, "--dry-run", "--json"))["total"] == 300

    first = await shop.spawn("replay", source, *span, "--name", "fix", "--rate", "50/s", "--yes")
    await eventually(lambda: len(shop.handled()) >= 200, "two thirds of the replay", START_WITHIN)
    first.kill()
    await first.wait()
    summary = await shop("replay", source, "--name", "fix", "--yes", "--json")
    assert summary["complete"] and summary["handled"] < 300
    assert set(map(int, shop.handled())) == set(range(100, 400))
