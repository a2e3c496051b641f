"""Pools and worker groups on real Ray, with workers that only report what they were given."""

import time
from contextlib import closing
from dataclasses import dataclass

import pytest
import torch

from megaflow.batch import Batch, Ragged
from megaflow.cluster.group import Collect, Dispatch, Replicas, Worker, WorkerGroup, WorkerSettings, remote
from megaflow.cluster.pools import Pools, Residence
from megaflow.errors import RunError


@pytest.fixture
def pools(ray_cluster):
    with closing(Pools({"left": [2, 2], "right": [1]}, "cpu")) as pools:
        yield pools


def test_dispatch_collect_and_the_first_failure(pools, tmp_path):
    class Echo(Worker):
        @remote(Dispatch.SPLIT, Collect.ROWS)
        def label(self, batch):
            self.seen = batch["number"].tolist()
            return batch.join(worker=[self.place.index] * len(batch))

        @remote()
        def report(self):
            return self.place.first_rank, self.place.first_local, self.seen

        @remote()
        def fail(self):
            time.sleep(0 if self.place.index == 2 else 600)
            raise ValueError("the cause")

    group = WorkerGroup("echo", Echo, pools["left"], WorkerSettings("cpu", {}, tmp_path))
    group.replicas = Replicas(of_worker=[0, 1, 0, 1], output_workers=[2, 3])
    group.wait_until_up()
    batch = Batch(prompts=Ragged.of([[1], [2], [1], [2]]), number=torch.arange(4))
    labelled = group.call(Echo.label, batch).result()
    assert (labelled["number"].tolist(), labelled["worker"]) == ([0, 1, 2, 3], [2, 3, 2, 3])
    assert group.call(Echo.report).result() == [(0, 0, [0, 2]), (1, 1, [1, 3]), (2, 0, [0, 2]), (3, 1, [1, 3])]
    with pytest.raises(RunError, match=r"echo worker 2 on 127.0.0.1 failed(.|\n)*ValueError: the cause"):
        group.call(Echo.fail).result()  # while the others hang


@dataclass(eq=False)
class Resident:
    name: str
    pool: object
    events: list

    def reside(self, residence):
        self.events.append(f"{self.name} {residence.name}")


def test_a_shared_pool_takes_turns_and_frees_memory_before_it_is_needed(pools):
    events = []
    actor, rollout = (Resident(name, pools["left"], events) for name in ("actor", "rollout"))
    everything, weights = Residence.ALL, Residence.WEIGHTS
    calls = [
        ("start actor", {actor: everything}),
        ("start rollout", {rollout: everything}),
        ("update", {actor: everything}),
        ("sync", {actor: weights, rollout: weights}),
        ("generate", {rollout: everything}),
        ("generate again", {rollout: everything}),
    ]
    futures = [pools.submit(name, needs, lambda name=name: events.append(f"<{name}>")) for name, needs in calls]
    futures[-1].result()
    assert ", ".join(events) == (
        "<start actor>, actor NONE, <start rollout>, rollout NONE, actor ALL, <update>, "
        "actor WEIGHTS, rollout WEIGHTS, <sync>, actor NONE, rollout ALL, <generate>, <generate again>"
    )


def test_different_pools_overlap_and_a_joint_call_holds_both(pools, tmp_path):
    class Waiter(Worker):
        @remote()
        def meet(self, own, other):
            own.touch()
            deadline = time.monotonic() + 60
            while not other.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            return other.exists()

    events, worker_settings = [], WorkerSettings("cpu", {}, tmp_path)
    left, right = (Resident(name, pools[name], events) for name in ("left", "right"))
    meetings = []
    for resident, other in (left, right), (right, left):
        group = WorkerGroup(resident.name, Waiter, resident.pool, worker_settings, span=2)
        files = tmp_path / resident.name, tmp_path / other.name
        work = lambda group=group, files=files: group.call(Waiter.meet, *files).result()  # noqa: E731
        meetings.append(pools.submit("meet", {resident: Residence.ALL}, work))

    def joint():
        time.sleep(0.2)
        events.append(all(meeting.done() for meeting in meetings))

    pools.submit("joint", dict.fromkeys([left, right], Residence.WEIGHTS), joint)
    pools.submit("after", {right: Residence.ALL}, lambda: events.append("after")).result()
    assert [meeting.result() for meeting in meetings] == [[True, True], [True]]
    assert events == [True, "after"], "with a pool to itself, a tenant is never moved"


def test_a_placement_that_cannot_be_met_says_what_is_needed_and_present(ray_cluster):
    with pytest.raises(RunError, match=r"each on one node: 4 GPU.\n  127.0.0.1 has \d+ CPU, with \d+ CPU free"):
        Pools({"all": [4]}, "cuda", timeout_s=1)
