"""The tenants' linked queues, beside plain lists."""

from random import Random

import pytest

from tidegate.scheduling.tenants import FairQueue


class Item:
    def __init__(self, tenant):
        self.tenant = tenant


@pytest.mark.parametrize("seed", range(5))
def test_each_tenants_jobs_come_out_once_and_in_order(seed):
    random, queue = Random(seed), FairQueue(None, lambda: None)
    waiting, out = {name: [] for name in (b"a", b"b", None)}, []
    for _ in range(2000):
        job = out.pop() if out and random.random() < 0.5 else Item(random.choice(list(waiting)))
        match random.choice(["push", "push", "front", "pop", "pop", "discard", "jump"]):
            case "push":
                queue.push(job)
                waiting[job.tenant].append(job)
            case "front":
                queue.push_front(job)
                waiting[job.tenant].insert(0, job)
            case "pop" if queue.ring:
                out.append(job := queue.pop(0))
                assert job is waiting[job.tenant].pop(0)
                assert getattr(job, "behind", None) is None
            case "discard":
                gone = [one for jobs in waiting.values() for one in jobs if random.random() < 0.1]
                queue.discard(gone)
                waiting = {name: [one for one in jobs if one not in gone] for name, jobs in waiting.items()}
                out += gone
            case "jump" if queue.ring:
                tenant = random.choice(queue.ring)
                jobs = waiting[tenant.name]
                tenant.jump(position := random.randrange(len(jobs)))
                jobs.insert(0, jobs.pop(position))
        assert {one.name: one.ready for one in queue.ring} == {k: jobs for k, jobs in waiting.items() if jobs}
