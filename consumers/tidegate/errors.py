"""The errors that Tidegate raises. Each has one message that names the cause and holds no secret."""

import os
import traceback


class TidegateError(Exception):
    """Base of the errors below."""


class ConfigError(TidegateError, ValueError):
    """A URL, setting or handler cannot be used as written."""


class BrokerError(TidegateError):
    """The broker cannot be reached, or refused a request."""


class TasksCancelled(TidegateError):
    """Nothing starts the adapter's and the fleet's tasks again, so the worker cannot go on."""

    def __init__(self) -> None:
        super().__init__("Something cancelled Tidegate's own tasks, as a loop over asyncio.all_tasks() does")


def describe(error: BaseException) -> str:
    """An error's type and where it was raised, for logs. Its text is left out: that may quote a payload."""
    theirs = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("tidegate", "asyncio")
    ]
    ends = [f"{os.path.basename(file)}:{line}" for file, line in dict.fromkeys(theirs[-1:] + theirs[:1])]
    ours = f" ({error})" if isinstance(error, ConfigError) else ""
    return type(error).__name__ + ours + (f" at {', from '.join(ends)}" if ends else "")
