"""Workers that come, go, crash and set messages aside at random."""

import asyncio
import random

import pytest

from tests.contract.support import Worker, numbered
from tests.rigs import Record, open_rig

KEYS = numbered(5, b"k")


class Handler(Worker):
    def assigned(self, assignment):
        super().assigned(assignment)
        self.gone = set()

    def holds(self, key):
        return [message for message in self.held if message.key == key and message not in self.gone]

    def act(self, chance, finished):
        key = chance.choice(KEYS)
        held = self.holds(key)
        roll = chance.random()
        if roll < 0.3:
            self.assignment.recall(key, chance.randint(1, 5))
        elif held and roll < 0.4 and key not in self.assignment.lanes:
            keep = chance.randrange(len(held))
            assert self.assignment.set_aside(key, held[keep:], held[:keep])
            self.gone.update(held[keep:])
        elif held and roll < 0.5 and set(held) <= set(self.recalled.get(key, ())):
            assert self.assignment.set_aside(key, held)
            self.gone.update(held)
        elif held:
            finished.append(Record(held[0].body, key))
            self.settle(held[0])
            self.gone.add(held[0])


async def run(seed):
    chance = random.Random(seed)
    records = [Record(body, chance.choice(KEYS)) for body in numbered(200)]
    finished, workers = [], []
    async with open_rig("memory", "memory://") as rig:
        source = await rig.source(partitions=3)
        await rig.produce(source, records)
        for _ in range(20_000):
            roll = chance.random()
            if not workers or (roll < 0.02 and len(workers) < 4):
                workers.append(await Handler.start(rig, source, read_ahead=chance.randint(1, 30)))
            elif roll < 0.03:
                leaver = workers.pop(chance.randrange(len(workers)))
                await chance.choice([leaver.stop, leaver.crash])()
            elif (worker := chance.choice(workers)).assignment:
                worker.act(chance, finished)
            assert await rig.unsettled(source) == len(records) - len(finished)
            if len(finished) == len(records):
                break
            await asyncio.sleep(0)
    return records, finished


@pytest.mark.parametrize("seed", range(20))
async def test_each_message_finishes_once_and_in_key_order(seed):
    records, finished = await run(seed)
    assert sorted(finished, key=lambda each: each.key) == sorted(records, key=lambda each: each.key)


async def test_the_same_calls_give_the_same_run():
    assert await run(1) == await run(1)
