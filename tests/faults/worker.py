"""One `tidegate run` process."""

import os
import sys
from pathlib import Path

from tests.brokers.process import Daemon

from .status import Status

_ROOT = Path(__file__).parents[2]


class Worker(Daemon):
    def __init__(self, log, module, url, proxy, *, threaded):
        self.proxy = proxy
        self.ending = False
        """Whether its end was asked for."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("TIDEGATE_")}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT), env.get("PYTHONPATH")]))
        env["TIDEGATE_BROKER"] = url
        env["FAULTS_THREADED"] = "1" if threaded else ""
        super().__init__("A worker", [sys.executable, "-m", "tidegate", "run", module], log, env)
        self._closed = False

    @property
    def exit_code(self):
        """`None` while it runs."""
        if self._process.poll() is not None:
            self.kill()
        return self._process.returncode

    @property
    def status(self):
        return Status.read(self._log.parent, self.pid)

    def signal(self, number):
        self._process.send_signal(number)

    def kill(self):
        # Only once: by a second time the id could be another process's.
        if not self._closed:
            self._closed = True
            super().kill()
