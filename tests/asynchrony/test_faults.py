"""Replicas that die under a run that samples ahead, and whole runs that are killed."""

import json
import random
import subprocess
import sys
import time

import psutil
import pytest

from megaflow.cluster import watch
from tests.asynchrony.support import GAP, SEPARATE, STALENESS, Versions, one_epoch, trained_batches, trained_rows
from tests.cluster.processes import Marked, wait_for
from tests.support.runs import on_workers, read_metrics, tiny_overrides, tiny_run, write_rows

LONG = ["data.max_response_length=100", "rollout={n:2,max_num_seqs:3}", "algorithm.max_staleness=2"]


def at_steps(run, actions):
    """Does each action when its step has its batch."""
    sample = run.feed.sample

    def acting(prompts, step):
        actions.get(step, lambda: None)()
        return sample(prompts, step)

    run.feed.sample = acting


def schedulers(run):
    return [psutil.Process(pids[0]) for pids in on_workers(run.rollout, lambda w: w.engine.server.get_all_child_pids())]


@pytest.mark.parametrize(
    "placement",
    ["placement.pools={actor:1,rollout:2}", pytest.param("trainer.n_gpus_per_node=2", marks=pytest.mark.slow)],
    ids=["separate", "shared"],
)
def test_a_dead_replica_is_replaced_while_the_other_serves(shells, tiny, tmp_path, placement):
    with tiny_run(shells, tiny(), tmp_path, *one_epoch(tmp_path, 10), *LONG, placement) as run:
        versions = Versions(run, tmp_path)
        batches = trained_batches(run)
        fleet = run.rollout.fleet
        up = []

        def wait_for_the_replacement():
            up.extend(fleet.up)
            wait_for(lambda: all(future.done() for future in fleet._replacements.values()), 200)

        at_steps(run, {1: schedulers(run)[0].kill, 4: wait_for_the_replacement})
        run.setup.flow(run)
        assert (
            fleet.generator.serving == [0, 1]
            and on_workers(run.rollout, lambda w: int(next(w.engine.requests._ids), 16))[0]
        )
    assert 1 in up and trained_rows(batches.values()) == list(range(20))
    assert max(versions.check(batch) for batch in batches.values()) > 0.01
    rows = read_metrics(tmp_path / "run")
    assert (
        sum(row["rollout/lost_replicas"] for row in rows) == 1 <= sum(row["rollout/reissued_requests"] for row in rows)
    )
    assert all(row[STALENESS] <= 2 and row.get(GAP, 0) < 1e-4 for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["rollout.free_cache_engine=true", SEPARATE], ids=["shared", "separate"])
def test_the_only_replica_is_replaced_in_training_and_in_validation(shells, tiny, tmp_path, placement):
    validating = [f"data.val_files={write_rows(tmp_path / 'val.jsonl', ['9+9='])}", "trainer.val_before_train=false"]
    with tiny_run(shells, tiny(), tmp_path, *one_epoch(tmp_path, 5), *LONG, placement, *validating) as run:
        batches = trained_batches(run)
        validate = run._validate

        def kill():
            schedulers(run)[0].kill()

        run._validate = lambda: kill() or validate()
        at_steps(run, {1: kill})
        run.setup.flow(run)
    assert trained_rows(batches.values()) == list(range(10)) and run.rollout.fleet.losses == 2
    assert "val-core/toy/acc/mean@1" in read_metrics(tmp_path / "run")[-1]


@pytest.mark.slow
def test_a_replica_that_is_frozen_at_a_sync_is_replaced(shells, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_INSPECT_EVERY_S", 1)
    with tiny_run(shells, tiny(), tmp_path, *one_epoch(tmp_path, 6), *LONG, SEPARATE) as run:
        batches = trained_batches(run)
        frozen = schedulers(run)[0]
        update = run.actor.update
        run.actor.update = lambda batch, step: (step == 1 and frozen.suspend()) or update(batch, step)
        run.setup.flow(run)
    assert trained_rows(batches.values()) == list(range(12)) and run.rollout.fleet.losses == 1
    assert not frozen.is_running() or frozen.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("placement", "seed"), [(SEPARATE, 0), ("trainer.n_gpus_per_node=1", 1)])
def test_after_sigkill_at_random_moments_each_prompt_is_trained_once(tiny, tmp_path, placement, seed):
    steps = 40
    keys = [*tiny_overrides(tiny(), tmp_path), *one_epoch(tmp_path, steps), *LONG, placement]
    keys += [f"trainer={{save_freq:2,max_actor_ckpt_to_keep:2,rollout_data_dir:'{tmp_path / 'trained'}'}}"]
    command = [sys.executable, "-m", "megaflow", "train", *keys]
    draws = random.Random(seed)
    step = 0
    for _ in range(4):
        step += draws.randint(4, 7)
        with Marked() as marked:  # which kills every process of the run at its end
            driver = subprocess.Popen(command, env=marked.environment)
            wait_for((tmp_path / f"trained/{step}.jsonl").exists, 300)
            time.sleep(draws.uniform(0, 1))
            driver.kill()
            assert driver.wait() == -9
    with Marked() as marked:
        subprocess.run(command, env=marked.environment, check=True, timeout=600)

    # A step that is trained again writes its file anew.
    lines = [line for step in range(1, steps + 1) for line in (tmp_path / f"trained/{step}.jsonl").open()]
    assert sorted(json.loads(line)["question"] for line in lines) == sorted(2 * [f"{n}?" for n in range(2 * steps)])
    rows = read_metrics(tmp_path / "run")
    assert [row["step"] for row in rows] == list(range(1, steps + 1)) and max(row[STALENESS] for row in rows) == 2
