"""Built-in scenarios in real time: a real broker, and an HTTP server or PostgreSQL in another process.

python -m benchmarks.capacity_real [SCENARIO ...] [--on kafka rabbitmq] [--postgres BIN_FOLDER]

Needs `pip install aiohttp asyncpg`. The simulator's figures for the same scenarios come last.
"""

import asyncio
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager
from itertools import accumulate
from pathlib import Path
from random import Random

import aiohttp
import asyncpg
from aiohttp import web

from benchmarks.fleet_stage import arguments, on_each
from tests.brokers.ports import free_port, is_listening
from tests.rigs import eventually
from tidegate import App, Overloaded
from tidegate.simulation.results import DependencyResult, Second, quantile, share
from tidegate.simulation.run import simulate
from tidegate.simulation.scenario import load_scenario
from tidegate.simulation.service import Service, unloaded_median

SCENARIOS = ("capacity-drop", "slowdown", "too-many-requests")


def serve(scenario, port):
    """The scenario's dependency behind HTTP. Like most servers, it finishes work whose caller has left."""

    async def application():
        service = Service(scenario.dependencies["api"], Random(0))

        async def call(request):
            try:
                await service.call()
            except Overloaded:
                return web.Response(status=429)
            return web.Response()

        async def advance(request):
            service.advance(scenario.at(int(request.match_info["second"])).dependencies["api"], 1)
            return web.Response()

        app = web.Application()
        app.add_routes([web.get("/", call), web.post("/{second}", advance)])
        return app

    web.run_app(application(), host="127.0.0.1", port=port, print=None, backlog=1024)


@asynccontextmanager
async def over_http(scenario):
    port = free_port()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(scenario, port), daemon=True)
    server.start()
    try:
        await eventually(lambda: is_listening(port), "the HTTP server", timeout=120)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:

            async def call():
                async with session.get("/") as response:
                    if response.status == 429:
                        raise Overloaded

            async def advance(second, model):
                async with session.post(f"/{second}"):
                    pass

            yield call, advance
    finally:
        server.kill()


@contextmanager
def postgres(binaries):
    with tempfile.TemporaryDirectory() as folder:
        user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        if user:
            shutil.chown(folder, user)

        def run(program, *words):
            command = [binaries / program, "-D", f"{folder}/data", *words]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        port = free_port()
        run("initdb", "--no-sync", "-U", "bench", "-A", "trust")
        run("pg_ctl", "start", "-w", "-l", f"{folder}/log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        try:
            yield f"postgresql://bench@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


@asynccontextmanager
async def over_sql(url, workers):
    """Each call locks one of a few hot rows, and holds it for the scenario's service time."""
    async with asyncpg.create_pool(url, min_size=60, max_size=90, reset=_no_reset) as pool:
        await pool.execute(
            "DROP TABLE IF EXISTS accounts; CREATE UNLOGGED TABLE accounts (id int, cents int)"
        )
        await pool.execute("INSERT INTO accounts SELECT generate_series(0, $1 - 1), 0", workers)
        running, seconds = [0] * workers, 0

        async def call():
            row = running.index(min(running))
            running[row] += 1
            try:
                await pool.execute(
                    "WITH locked AS (UPDATE accounts SET cents = cents + 1 WHERE id = $1 RETURNING 1) "
                    "SELECT pg_sleep($2) FROM locked",
                    row,
                    seconds,
                )
            finally:
                running[row] -= 1

        async def advance(second, model):
            nonlocal seconds
            seconds = model.service

        yield call, advance


async def _no_reset(connection):
    pass


async def rehearse(rig, scenario, dependency):
    """Latency is taken at the caller here, so it includes the client, the network and the server's stack."""
    source, result, latencies = await rig.source(), DependencyResult(), []
    needed = sum(
        (end - start) * scenario.at(start).dependencies["api"].capacity for start, end in scenario.phases()
    )
    await rig.produce(source, [b"work"] * int(needed * 1.3))
    app = App(rig.url, group=rig.group, grace=0)
    api = app.dependency("api", timeout=scenario.dependencies["api"].timeout)
    working = asyncio.Event()
    async with dependency as (call, advance):

        @app.handler(source, uses=api)
        async def handle(body: bytes) -> None:
            working.set()
            started = time.monotonic()
            await call()
            latencies.append(time.monotonic() - started)

        await advance(0, scenario.dependencies["api"])
        async with app.running():
            await working.wait()
            began = time.monotonic()
            for start, end in scenario.phases():
                model = scenario.at(start).dependencies["api"]
                await advance(start, model)
                unloaded = unloaded_median(model)
                for second in range(start, end):
                    await asyncio.sleep(began + second + 1 - time.monotonic())
                    seen = (len(latencies), model.capacity, app.governor().bulkheads["api"].limit, api.level)
                    result.record(
                        Second(model.capacity, *seen, quantile(latencies, 0.5), unloaded), latencies
                    )
                    latencies.clear()
                result.end_phase(model)
    return result


def line(result):
    return " | ".join(
        f"{phase.share:.0%} ({share(result.seconds[phase.start + 10 : phase.end]):.0%} after 10 s), "
        f"{phase.latency:.2f}x, limit {phase.limit}, 90% after {phase.reached_after} s, "
        f"{phase.level}"
        for phase in result.phases
    )


def shortened(name, seconds, exact):
    """The scenario with each phase cut to `seconds`, or to 80 calls' time if that is longer."""
    scenario = load_scenario(name)
    times = (scenario.at(start).dependencies["api"].call_time for start, _ in scenario.phases())
    *starts, duration = accumulate(round(max(seconds, 80 * each)) for each in times)
    changes = [one.model_copy(update={"at": at}) for one, at in zip(scenario.changes, starts, strict=True)]
    model = scenario.dependencies["api"].model_copy(update={"spread": 0} if exact else {})
    return scenario.model_copy(
        update={"duration": duration, "changes": changes, "dependencies": {"api": model}}
    )


def main():
    parser = arguments(__doc__)
    parser.add_argument("scenarios", nargs="*", default=SCENARIOS)
    parser.add_argument("--phase", type=int, default=20, help="Seconds for each phase.")
    parser.add_argument("--postgres", type=Path, help="Run `slowdown` against the PostgreSQL in this folder.")
    options = parser.parse_args()
    in_sql = "slowdown" if options.postgres else None
    # `pg_sleep` has no spread.
    scenarios = {name: shortened(name, options.phase, exact=name == in_sql) for name in options.scenarios}

    async def measure(stage):
        for name, scenario in scenarios.items():
            if name == in_sql:
                with postgres(options.postgres) as url:
                    dependency = over_sql(url, scenario.dependencies["api"].workers)
                    result = await rehearse(stage.rig, scenario, dependency)
            else:
                result = await rehearse(stage.rig, scenario, over_http(scenario))
            stage.report(f"{name}: {line(result)}")

    on_each(options.on, measure)
    for name, scenario in scenarios.items():
        print(f"simulated: {name}: {line(simulate(scenario).dependencies['api'])}")


if __name__ == "__main__":
    main()
