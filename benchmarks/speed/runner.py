"""Imports one contender, and forks a fresh process for each job, which saves importing it every time.

Jobs come pickled on standard input, and results leave on standard output.
"""

import cProfile
import importlib
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import BinaryIO, NoReturn

from . import meter
from .job import Cannot, Job, Result

_LONGEST_JOB = 180


def _measure(run: Callable[[Job], None], job: Job, pipe: BinaryIO) -> NoReturn:
    def end(result: Result) -> NoReturn:
        pipe.write(pickle.dumps(result))
        pipe.flush()
        os._exit(0)

    def watch() -> None:
        try:
            meter.started()
            if job.profile:
                signal.raise_signal(signal.SIGUSR1)
                threading.Timer(job.seconds, signal.raise_signal, [signal.SIGUSR2]).start()
                profiled.wait()
                end(Result(problem="profiled"))
            end(Result(meter.measure(job)))
        except meter.Failed as error:
            end(Result(problem=f"failed: {error}"))

    def save_profile(*_: object) -> None:
        profiler.dump_stats(str(job.profile))
        profiled.set()

    # Signal handlers run in the main thread, which is the one to profile.
    profiler, profiled = cProfile.Profile(), threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: profiler.enable())
    signal.signal(signal.SIGUSR2, save_profile)
    signal.alarm(_LONGEST_JOB)
    threading.Thread(target=watch, daemon=True).start()
    try:
        run(job)
        threading.Event().wait()
    except Cannot as why:
        end(Result(problem=f"cannot: {why}"))
    except BaseException as error:
        traceback.print_exc()
        end(Result(problem=f"failed: {type(error).__name__}"))
    raise AssertionError


def _forked(run: Callable[[Job], None], job: Job) -> Result:
    reading, writing = os.pipe()
    # Some peers keep state in the working directory.
    with tempfile.TemporaryDirectory() as folder:
        if (child := os.fork()) == 0:
            os.chdir(folder)
            _measure(run, job, os.fdopen(writing, "wb"))
        os.close(writing)
        with os.fdopen(reading, "rb") as pipe:
            answer = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return pickle.loads(answer) if answer else Result(problem=f"failed: the process ended with {code}")


def main() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a contender prints must not end up among the results.
    try:
        run, missing = importlib.import_module(f"{__package__}.contenders.{sys.argv[1]}").run, None
    except ModuleNotFoundError as error:
        run, missing = None, Result(problem=f"not installed: {error.name}")
    while sys.stdin.buffer.peek():
        job = pickle.load(sys.stdin.buffer)
        pickle.dump(missing or _forked(run, job), results)
        results.flush()


if __name__ == "__main__":
    main()
