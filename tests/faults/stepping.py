"""The app, with a wall clock that is off by the seconds in the file `step`."""

import contextlib
import time
from pathlib import Path

_real = time.time


def _stepped():
    with contextlib.suppress(FileNotFoundError, ValueError):
        return _real() + float(Path("step").read_text())
    return _real()


time.time = _stepped

from .app import app  # noqa: E402, F401
