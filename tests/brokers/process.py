"""Child processes that do not outlive the test run."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .errors import BrokerFailed

Command = Sequence[str | Path]


def run(
    command: Command, *, env: Mapping[str, str] | None = None, stdin: str = "", timeout: float = 120
) -> str:
    """Run a command to its end and return its standard output."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(command, env=env, timeout=timeout, input=stdin, capture_output=True, text=True)
    except subprocess.TimeoutExpired:
        raise BrokerFailed(f"{name} did not finish in {timeout:g} s.") from None
    if done.returncode:
        raise BrokerFailed(f"{name} exited with {done.returncode}:\n{_tail(done.stdout + done.stderr)}")
    return done.stdout


class Daemon:
    """A server in a process group of its own, with its output appended to a file."""

    def __init__(self, name: str, command: Command, log: Path, env: Mapping[str, str] | None = None) -> None:
        self._name = name
        self._log = log
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                command,
                env=env,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                # Linux may share the processor out by session, and dozens would starve the tests' own.
                process_group=0,
            )
        # Nothing is ever written to this pipe. It closes when we die, even by SIGKILL.
        self._watchdog = subprocess.Popen(
            ["sh", "-c", f"read -r line; kill -s KILL -- -{self.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def pid(self) -> int:
        """The server's process id, which is also its group's."""
        return self._process.pid

    def output(self) -> str:
        """What this run of the server has written so far."""
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def wait_until(self, ready: Callable[[], bool], timeout: float = 120) -> None:
        deadline = time.monotonic() + timeout
        while not ready():
            if (status := self._process.poll()) is not None:
                raise BrokerFailed(f"{self._name} exited with {status}:\n{_tail(self.output())}")
            if time.monotonic() > deadline:
                raise BrokerFailed(f"{self._name} was not ready in {timeout:g} s:\n{_tail(self.output())}")
            time.sleep(0.1)

    def stop(self, grace: float = 30) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self.kill()

    def kill(self) -> None:
        # macOS answers with PermissionError when only zombies are left in the group.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._watchdog.kill()
        self._watchdog.communicate()
        self._process.wait()


def _tail(text: str, lines: int = 30) -> str:
    return "\n".join(text.splitlines()[-lines:])
