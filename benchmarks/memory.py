"""A worker's peak memory while it drains a backlog, on real brokers and under default settings.

python -m benchmarks.memory [--on kafka quorum rabbitmq] [--backlogs 100000x1000 1000000x1000 1000x1000000]
"""

import argparse
import asyncio

from tests.brokers import running
from tests.faults.scenario import REAL, broker_of, staged
from tests.faults.script import keyed

BACKLOGS = [(100_000, 1000), (1_000_000, 1000), (1000, 1_000_000)]
# Sent this many bytes at a time, to keep the producer's own memory small.
_PART = 20_000_000


async def measure(kind, url, count, size):
    async with staged(kind, url) as stage:
        await stage.open(options={})
        part = max(1, _PART // size)
        for first in range(0, count, part):
            # Handlers hang at first, so that the worker reads all that it will, and then run at full speed.
            await stage.send(keyed(min(part, count - first), keys=part, act="hang", size=size))
        worker = await stage.start()
        await stage.until(lambda: worker.status.held, "the first messages")
        await stage.running_for(worker, 10)
        stage.switch("release")
        await stage.check()
        status = worker.status
        print(
            f"{kind}, {count:,} messages of {size:,} bytes: peak RSS {status.most_rss / 1e6:.0f} MB;",
            f"held at most {status.most_held:,} messages and {status.most_bytes / 1e6:.1f} MB,",
            f"under a cap of {stage.settings.buffer_bytes / 1e6:.1f} MB",
            flush=True,
        )


def backlog(text):
    count, size = map(int, text.lower().split("x"))
    return count, size


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--on", nargs="+", choices=REAL, default=REAL, help="rabbitmq is a classic queue")
    parser.add_argument("--backlogs", nargs="+", type=backlog, default=BACKLOGS, metavar="COUNTxBYTES")
    arguments = parser.parse_args()
    for kind in arguments.on:
        with running(broker_of(kind)) as url:
            for count, size in arguments.backlogs:
                asyncio.run(measure(kind, url, count, size))


if __name__ == "__main__":
    main()
