"""The life cycle that both native brokers share."""

import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Self

from .ports import free_port, is_listening
from .process import Daemon


class NativeBroker(ABC):
    """A broker that keeps its ports and data from one `start()` to the next, until `close()`.

    `settings` is laid over the defaults and read at every start, so it can be changed between restarts,
    or filled in after construction with values that depend on `port` or `folder`.
    """

    ready_line: ClassVar[str]

    def __init__(self, settings: Mapping[str, object] | None = None) -> None:
        self.settings = dict(settings or {})
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="tidegate-broker-"))
        self._daemon: Daemon | None = None

    @property
    @abstractmethod
    def url(self) -> str: ...

    @abstractmethod
    def _launch(self) -> Daemon: ...

    @property
    def pid(self) -> int:
        """The id of the broker's process group: `os.killpg(broker.pid, SIGSTOP)` freezes it."""
        return self._running().pid

    @property
    def log(self) -> Path:
        return self.folder / "server.log"

    def start(self, *, wait: bool = True) -> None:
        """Start the broker. Members of a cluster pass `wait=False`, since none is ready alone."""
        if self._daemon is not None:
            raise RuntimeError("The broker is already running.")
        self._daemon = self._launch()
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        daemon = self._running()
        try:
            daemon.wait_until(lambda: self.ready_line in daemon.output())
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        """Shut down cleanly."""
        if self._daemon is not None:
            self._daemon.stop()
            self._daemon = None

    def kill(self) -> None:
        """Crash, with SIGKILL."""
        if self._daemon is not None:
            self._daemon.kill()
            self._daemon = None
            # The port may belong to a grandchild, which we cannot wait for.
            deadline = time.monotonic() + 10
            while is_listening(self.port) and time.monotonic() < deadline:
                time.sleep(0.02)

    def close(self) -> None:
        """End the broker and delete its data."""
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _running(self) -> Daemon:
        if self._daemon is None:
            raise RuntimeError("The broker is not running.")
        return self._daemon

    def _write_settings(self, path: Path, defaults: Mapping[str, object]) -> None:
        """Write the `key = value` lines that both brokers read. A value of None removes a default."""
        lines = (
            f"{key} = {str(value).lower() if isinstance(value, bool) else value}\n"
            for key, value in {**defaults, **self.settings}.items()
            if value is not None
        )
        path.write_text("".join(lines))
