"""The adaptive limit beside fixed ones, on the real engine with a virtual clock.

python -m benchmarks.capacity [SCENARIO ...] [--seed N] [--seeds N] [--no-fixed]
python -m benchmarks.capacity --one-limit
python -m benchmarks.capacity --random 20 [--seed N] [--lead SECONDS] [--replicas N]
"""

import argparse
import math
from random import Random
from typing import NamedTuple

from tidegate.simulation.results import quantile, share
from tidegate.simulation.run import simulate
from tidegate.simulation.scenario import Scenario, built_in, load_scenario

FIXED_LIMITS = (2, 3, 5, 10, 20, 30, 50, 100, 200, 500, 1000)
HARD_FOR_FIXED = ("huge", "capacity-drop", "thrashing")


class Figures(NamedTuple):
    overall: float
    """Goodput over the whole run."""
    goodput: float
    """In the worst phase, once the time allowed for finding the capacity is over."""
    latency: float
    reached: float
    """The longest time to 90%, over the time allowed."""
    seconds: float
    level: str

    def __str__(self):
        return (
            f"{self.overall:4.0%} overall, {self.goodput:4.0%} worst phase, {self.latency:5.2f}x, "
            f"90% after {self.seconds:g} s ({self.reached:.1f} of allowed), {self.level}"
        )


def figures(scenario, seed, limit=None):
    settings = {"dependencies": {"api": {"adaptive": False, "max_concurrency": limit}}} if limit else {}
    result = simulate(scenario, seed=seed, **settings).dependencies["api"]
    goodput, latency, reached = [], [], []
    for phase in result.phases:
        allowed = math.ceil(max(10, 50 * scenario.at(phase.start).dependencies["api"].call_time))
        if settled := result.seconds[phase.start + allowed : phase.end]:
            goodput.append(share(settled))
            latency.append(phase.latency or math.inf)
            after = math.inf if phase.reached_after is None else phase.reached_after
            reached.append((after / allowed, after))
    level = str(max(second.level for second in result.seconds))
    return Figures(share(result.seconds), min(goodput), max(latency), *max(reached), level)


def knee(scenario, model):
    """The fixed limit that just keeps the dependency busy."""
    lead = max(traffic.lead for traffic in scenario.sources.values())
    return model.capacity / (1 - model.errors) * (lead + model.call_time) / scenario.replicas


def best_fixed(scenario, seed):
    """Of the limits at and near each phase's knee, the one with the best worst phase."""
    models = [scenario.at(start).dependencies["api"] for start, _ in scenario.phases()]
    if len(models) == 1:  # Nothing changes under a fixed limit, so a part says as much as the whole.
        duration = min(scenario.duration, max(60, 150 * models[0].call_time))
        scenario = scenario.model_copy(update={"duration": duration})
    knees = {knee(scenario, model) for model in models}
    factors = (0.85, 1, 1.4) if len(knees) > 1 else (1, 1.4)
    limits = sorted({math.ceil(one * factor - 1e-6) for one in knees for factor in factors})
    runs = {limit: figures(scenario, seed, limit) for limit in limits}
    return max(runs.items(), key=lambda run: (round(min(run[1].goodput, 1), 2), -run[1].latency))


def attainable(scenario, seed):
    """The worst phase's goodput, if each phase had its own best fixed limit from the start."""
    best = []
    for start, end in scenario.phases():
        alone = {"dependencies": scenario.at(start).dependencies, "changes": [], "duration": end - start}
        busy = knee(scenario, alone["dependencies"]["api"])
        limits = {max(1, round(busy * factor)) for factor in (0.85, 1, 1.15, 1.4)}
        best.append(max(figures(scenario.model_copy(update=alone), seed, limit).goodput for limit in limits))
    return min(best)


def one_limit(seed):
    """A limit's worst case over three scenarios. Over all of them it can only be worse."""
    for limit in FIXED_LIMITS:
        worst = 1
        for name in HARD_FOR_FIXED if limit < 200 else reversed(HARD_FOR_FIXED):
            if worst > 0.25:
                worst = min(worst, figures(load_scenario(name), seed, limit).goodput)
        print(f"limit {limit}: at most {worst:.0%}", flush=True)


def drawn(random, lead=0, replicas=1):
    """A backlog on a random dependency, whose workers, speed or distance then change."""

    def between(low, high):
        return low * (high / low) ** random.random()

    workers = round(between(2, 300))
    service = workers / between(30, 400)
    model = {
        "workers": workers,
        "service": service,
        "spread": random.choice([0.1, 0.3, 0.5, 1]),
        "network": random.choice([0, 0, service * between(0.1, 2)]),
    }
    model |= random.choice(
        [{}, {}, {"dear_share": 0.05, "dear_factor": 10}, {"thrash": 0.5}, {"queue": workers}]
    )
    change = random.choice(
        [
            {"workers": max(round(workers * between(0.1, 3)), 1)},
            {"service": service * between(0.3, 6)},
            {"network": service * between(0.5, 4)},
            {"outside": workers / service * random.uniform(0.1, 0.45)},
        ]
    )
    slowest = max(service, change.get("service", 0)) * 1.5 + max(model["network"], change.get("network", 0))
    phase = math.ceil(max(40, 120 * slowest))
    values = {
        "duration": 2 * phase,
        "replicas": replicas,
        "dependencies": {"api": model | {"timeout": slowest * between(15, 100)}},
        "sources": {"jobs": {"backlog": 10**9, "lead": lead}},
        "changes": [{"at": phase, "dependencies": {"api": change}}],
    }
    return Scenario.check(values, "A random scenario")


def at_random(count, seed, lead, replicas):
    runs = []
    for number in range(seed, seed + count):
        scenario = drawn(Random(number), lead, replicas)
        runs.append(figures(scenario, number))
        print(f"random {number}: {runs[-1]}", flush=True)
        if runs[-1].goodput < 0.9:
            for part in scenario, *scenario.changes:
                print(" ", part.dependencies["api"].model_dump(exclude_unset=True))
            print(f"  with the best fixed limit for each phase: {attainable(scenario, number):.0%}")
    print(summary(runs))


def summary(runs):
    goodput, latency, count = [run.goodput for run in runs], [run.latency for run in runs], len(runs)
    return (
        f"goodput: median {quantile(goodput, 0.5):.0%}, worst {min(goodput):.0%}, "
        f"{sum(one >= 0.9 for one in goodput)} of {count} at 90%; "
        f"latency: median {quantile(latency, 0.5):.2f}x, worst {max(latency):.2f}x, "
        f"{sum(one <= 2 for one in latency)} within 2x; {sum(run.reached <= 1 for run in runs)} in time"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenarios", nargs="*", default=built_in())
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, help="Sum up the adaptive limit over this many seeds.")
    parser.add_argument("--no-fixed", action="store_true")
    parser.add_argument("--only-fixed", action="store_true")
    parser.add_argument("--one-limit", action="store_true")
    parser.add_argument("--random", type=int)
    parser.add_argument("--lead", type=float, default=0, help="Work before each random scenario's calls.")
    parser.add_argument("--replicas", type=int, default=1, help="Of each random scenario.")
    options = parser.parse_args()
    if options.one_limit:
        one_limit(options.seed)
    elif options.random:
        at_random(options.random, options.seed, options.lead, options.replicas)
    elif options.seeds:
        for name in options.scenarios:
            seeds = range(options.seed, options.seed + options.seeds)
            print(f"{name:18}", summary([figures(load_scenario(name), seed) for seed in seeds]), flush=True)
    else:
        for name in options.scenarios:
            scenario = load_scenario(name)
            if not options.only_fixed:
                print(f"{name:18} adaptive  {figures(scenario, options.seed)}", flush=True)
            if not options.no_fixed:
                limit, best = best_fixed(scenario, options.seed)
                print(f"{name:18} fixed {limit:<3} {best}", flush=True)


if __name__ == "__main__":
    main()
