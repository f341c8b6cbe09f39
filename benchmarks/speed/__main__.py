"""Runs each workload through each contender, and prints a Markdown table as it goes."""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import pickle
import platform
import pstats
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from tests.brokers import BrokerFailed, BrokerUnavailable, running

from .contenders import BROKERS, CONTENDERS, Contender
from .job import Job, Result
from .report import LEGEND, Row, heading
from .stages import Place, Stage, open_stage
from .workloads import WORKLOADS, Workload

_ROLES = ("tidegate", "bare", "peer")


def _names(known: Iterable[str]) -> Callable[[str], list[str]]:
    choices = list(known)

    def names(text: str) -> list[str]:
        given = text.lower().replace(",", " ").split()
        if not given or set(given) - set(choices):
            raise argparse.ArgumentTypeError(f"choose among {', '.join(choices)}")
        return given

    return names


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    for option, known in {
        "--workloads": [each.name for each in WORKLOADS],
        "--brokers": list(BROKERS),
        "--contenders": [each.name for each in CONTENDERS],
    }.items():
        parser.add_argument(option, type=_names(known), default=known, metavar="A,B", help=", ".join(known))
    parser.add_argument(
        "--repeats",
        type=int,
        help="runs of Tidegate, the best bare client and the best peer (3 on headline workloads, else 1)",
    )
    parser.add_argument("--repeat-all", action="store_true", help="repeat the other contenders too")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of each backlog (1)")
    parser.add_argument("--seconds", type=float, default=1.5, help="the longest that one run is timed (1.5)")
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also write each row here, as a line of JSON"
    )
    parser.add_argument(
        "--profile",
        type=os.path.abspath,
        metavar="FILE",
        help="profile Tidegate instead, and keep the last one here",
    )
    options = parser.parse_args()
    if (options.repeats is not None and options.repeats < 1) or not (
        options.seconds > 0 and options.scale > 0
    ):
        parser.error("--repeats, --seconds and --scale must be above 0")
    if options.profile:
        options.contenders, options.repeats = ["tidegate"], 1
    return options


class Bench:
    def __init__(self, options: argparse.Namespace, stack: contextlib.AsyncExitStack) -> None:
        self._options, self._stack = options, stack
        self._urls: dict[str, str] = {}
        self._stages: dict[str, Stage] = {}
        self._runners: dict[Contender, subprocess.Popen[bytes]] = {}

    async def row(self, workload: Workload, broker: str, contenders: list[Contender]) -> Row:
        """A round is one run of each contender, so that a slow spell of the machine falls on all alike."""
        options, stage = self._options, await self._stage(broker)
        row = Row(workload, broker, {each: [] for each in contenders})
        repeats = options.repeats or (3 if workload.headline else 1)
        repeated = len(contenders if options.repeat_all else {each.role for each in contenders})
        places = await stage.places(workload, len(contenders) + repeated * (repeats - 1))
        for round_ in range(repeats):
            if round_ == 1 and not options.repeat_all:
                contenders = [best for role in _ROLES if (best := row.best(role))]
            for contender in contenders:
                row.runs[contender].append(await self._run(contender, workload, stage, places.pop()))
        for place in places:
            await stage.clear(place)
        return row

    async def _run(self, contender: Contender, workload: Workload, stage: Stage, place: Place) -> Result:
        options = self._options
        job = Job(
            workload, place.rig.url, place.group, place.sources, place.spare, options.seconds, options.profile
        )
        async with asyncio.TaskGroup() as tasks:
            live = workload.mode == "latency"
            trickle = tasks.create_task(stage.trickle(place, workload.backlog)) if live else None
            result = await asyncio.to_thread(self._ask, contender, job)
            if trickle:
                trickle.cancel()
        await stage.clear(place)
        return result

    def _ask(self, contender: Contender, job: Job) -> Result:
        if not shutil.which(contender.python):
            return Result(problem=f"not installed: {contender.python}")
        if contender not in self._runners:
            command = [contender.python, "-m", f"{__package__}.runner", contender.module]
            folder = Path(sys.prefix, "peers", contender.package)
            environment = os.environ | {"PYTHONPATH": str(folder)} if contender.package else None
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            self._runners[contender] = self._stack.enter_context(process)
        runner = self._runners[contender]
        assert runner.stdin and runner.stdout
        pickle.dump(job, runner.stdin)
        runner.stdin.flush()
        result: Result = pickle.load(runner.stdout)
        return result

    async def _stage(self, broker: str) -> Stage:
        server = "kafka" if broker == "kafka" else "rabbitmq"
        if server not in self._urls:
            self._urls[server] = self._stack.enter_context(running(server))
        if broker not in self._stages:
            self._stages[broker] = await open_stage(broker, self._urls[server], self._stack)
        return self._stages[broker]


async def main(options: argparse.Namespace) -> bool:
    """Returns whether all of Tidegate's runs passed their checks."""
    print(f"Python {platform.python_version()} on {os.cpu_count()} cores. {LEGEND}")
    began, passed, shown = time.monotonic(), True, None
    chosen = [each for each in WORKLOADS if each.name in options.workloads]
    pairs = [(each, broker) for each in chosen for broker in options.brokers if getattr(each, broker)]
    pairs.sort(key=lambda pair: (not pair[0].headline, pair[1] != "kafka"))
    async with contextlib.AsyncExitStack() as stack:
        bench = Bench(options, stack)
        lines = options.json and stack.enter_context(options.json.open("w"))
        for workload, broker in pairs:
            contenders = [
                each for each in CONTENDERS if each.name in options.contenders and broker in each.brokers
            ]
            if not contenders:
                continue
            row_began = time.monotonic()
            row = await bench.row(workload.on(broker, options.scale), broker, contenders)
            if contenders != shown:
                print(heading(shown := contenders))
            print(row.markdown(), flush=True)
            if lines:
                print(json.dumps(row.json() | {"took": time.monotonic() - row_began}), file=lines, flush=True)
            problem = row.problem(contenders[0]) if contenders[0].role == "tidegate" else ""
            if problem == "profiled":
                pstats.Stats(options.profile).strip_dirs().sort_stats("tottime").print_stats(40)
            passed &= not problem.startswith("failed")
    print(f"\nThis took {time.monotonic() - began:.0f} s.")
    return passed


if __name__ == "__main__":
    # The loader's client reports each retry on a new topic, and each topic that was deleted.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    try:
        sys.exit(not asyncio.run(main(_options())))
    except (BrokerFailed, BrokerUnavailable) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
