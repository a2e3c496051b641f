"""The rule that bounds staleness, on simulated time, and what the run says of its pools."""

import itertools
import random

import pytest

from megaflow.experience.streaming.window import StalenessWindow
from megaflow.tracking.symptoms import Bottleneck, PoolTimes

pytestmark = pytest.mark.quick


def simulate(seed, drops):
    """Groups finish in a random order, some of them very late. Returns what each step trained, and what was dropped."""
    draws = random.Random(seed)
    bound, batch_size, steps = draws.randint(1, 4), draws.randint(1, 5), draws.randint(1, 14)
    rejected_share = draws.choice([0, 0, 0.4])
    window = StalenessWindow(batch_size, steps, 1, drops)
    numbers = itertools.count()
    version, ends, trained, dropped, rejected = {}, {}, [], [], []
    now = 0
    for step in range(1, steps + 1):
        while True:
            while window.has_room(step + bound):
                group = next(numbers)
                window.admit(group, step + bound)
                version[group], ends[group] = step - 1, now + draws.choice([1, 1, 1, 30]) * draws.random()
            if batch := window.next_batch():
                break
            group = min(ends, key=ends.get)  # it fails if the step waits with nothing in flight
            now = max(now, ends.pop(group))
            window.finish(group, version[group] + 1 + bound)
            if draws.random() < rejected_share:
                window.remove(group)
                rejected.append(group)
        expired = window.take(batch)
        assert len(batch) == batch_size and all(step - 1 - version[group] <= bound for group in batch)
        assert all(step - version[group] > bound for group in expired), "the next step could still have had it"
        ends = {group: end for group, end in ends.items() if group not in expired}
        trained += batch
        dropped += expired
        now += 1
    assert sorted(trained + dropped + rejected) == sorted(version), "each group has one fate, and none is left over"
    return trained, dropped


def test_by_default_every_group_is_trained_within_the_bound():
    runs = [simulate(seed, drops=False) for seed in range(300)]
    assert not any(dropped for _, dropped in runs)
    assert sum(trained != sorted(trained) for trained, _ in runs) > 100, "groups are taken as they finish"


def test_dropping_keeps_the_bound_and_accounts_for_every_group():
    assert sum(bool(simulate(seed, drops=True)[1]) for seed in range(300)) > 50


def test_a_step_waits_only_for_a_group_that_is_about_to_expire():
    window = StalenessWindow(batch_size=1, total_steps=9, next_step=1, drops_slow_groups=False)
    for group in "slow", "quick":
        window.admit(group, 2)
    assert not window.has_room(2)
    window.finish("quick", 2)
    assert window.take(window.next_batch()) == [] and window.has_room(3)
    window.admit("later", 3)
    window.finish("later", 3)
    assert window.next_batch() is None
    window.finish("slow", 2)
    assert window.next_batch() == ["slow"]


@pytest.mark.parametrize(
    ("sampling", "training", "words"),
    [
        (9.5, {"train": 4, "gen": 0}, "is sampling, on the pool 'gen'"),
        (9.5, {"train": 4, "gen": 0}, "(idle in the last 10 steps: train 60%, gen 5%)"),
        (3, {"train": 9, "gen": 0}, "is training, on the pool 'train'"),
        (2, {"train": 3, "gen": 0}, "no pool is the bottleneck"),
        (3, {"gen": 6}, "is training, which takes most of the time of the pool 'gen'"),
    ],
)
def test_the_bottleneck_is_named_once_and_again_at_the_end(sampling, training, words):
    bottleneck = Bottleneck("gen")
    said = {step: bottleneck.after_step(PoolTimes(10, sampling, training), step == 25) for step in range(1, 26)}
    assert [step for step, line in said.items() if line] == [10, 25] and words in said[10]


def test_a_replica_that_one_slow_response_keeps_busy_is_not_the_bottleneck():
    times = PoolTimes(10, 9.5, {"train": 3, "gen": 0}, held_up=5)
    assert "no pool but the slowest responses" in Bottleneck("gen").after_step(times, is_last=True)
