"""Trained weights outlive a failure, and are saved by the clock."""

import errno

import pandas
import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.commands import command, saved_steps, sft_keys  # noqa: F401
from tests.support.runs import read_metrics, tiny_overrides

# ruff: noqa: F811
FLOW = """
import os
from functools import partial

from megaflow.algorithms.supervised import likelihood_loss
from megaflow.extend import ACTOR, flow

def loss(rows, aggregate, fails):
    if fails:
        raise ValueError("planted in the loss")
    return likelihood_loss(rows, aggregate=aggregate)

@flow([ACTOR], "conversations")
def mine(run):
    def fails(place, step=3):
        return os.environ["FAILS"] == place and run.step == step

    def validate(examples):
        if fails("validation", 2):
            raise ValueError("planted in the validation")
        return {"val/steps": run.state.get("steps", 0)}

    for examples in run.steps(validate):
        run.state["steps"] = run.state.get("steps", 0) + 1
        if fails("flow"):
            run.draw()
            raise ValueError("planted in the flow")
        run.log(examples, run.actor.train(examples, partial(loss, fails=fails("loss")), run.step))
        if fails("after"):
            raise ValueError("planted after the update")
"""
REWARD = """
import os

def compute_score(data_source, solution_str, ground_truth):
    return float("nan") if os.path.exists({marker!r}) else len(solution_str) / 10
"""


@pytest.fixture
def keys(tiny, tmp_path):
    (tmp_path / "flow.py").write_text(FLOW)
    own = f"flow={tmp_path}/flow.py:mine", f"data.val_files={tmp_path}/train.jsonl", "trainer.test_freq=1"
    return [*sft_keys(tiny(), tmp_path), *own]


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_a_failed_run_goes_on_as_if_unbroken(command, keys, tmp_path, monkeypatch):
    monkeypatch.setenv("FAILS", "")
    assert command("train", *keys).status == 0
    assert saved_steps(tmp_path / "run") == []
    for place in "flow", "validation", "loss":
        folder = f"trainer.default_local_dir={tmp_path / place}"
        monkeypatch.setenv("FAILS", place)
        if place == "loss":
            status, text = command("train", *keys, folder)
            assert status == 1 and "planted in the loss" in text
        else:
            with pytest.raises(ValueError, match=f"planted in the {place}"):
                command("train", *keys, folder)
        assert saved_steps(tmp_path / place) == [2]
        monkeypatch.setenv("FAILS", "")
        assert "resuming after step 2" in command("train", *keys, folder).text
        torch.testing.assert_close(weights(tmp_path / place / "final"), weights(tmp_path / "run/final"), rtol=0, atol=0)
        rows = read_metrics(tmp_path / place)
        assert [row["step"] for row in rows] == [0, 1, 2, 3] and rows[-1]["val/steps"] == 3

    monkeypatch.setenv("FAILS", "after")
    with pytest.raises(ValueError, match="planted after the update"):
        command("train", *keys, f"trainer.default_local_dir={tmp_path}/after")
    assert saved_steps(tmp_path / "after") == [], "the weights are no longer those of step 2, and step 3 has not ended"
    [rescued] = (tmp_path / "after").glob("rescued/*/model")
    torch.testing.assert_close(weights(rescued), weights(tmp_path / "run/final"), rtol=0, atol=0)


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_reward_that_is_nan_costs_no_training_and_no_row(command, tiny, tmp_path, staleness):
    keys = [*tiny_overrides(tiny(), tmp_path), f"algorithm.max_staleness={staleness}", "data.train_batch_size=2"]
    keys += ["trainer.total_training_steps=4", f"trainer.rollout_data_dir={tmp_path}/rollouts"]
    (tmp_path / "reward.py").write_text(REWARD.format(marker=str(tmp_path / "run/metrics.jsonl")))
    status, text = command("train", *keys)
    assert status == 1 and "nan" in text.lower() and "The last complete checkpoint is" in text
    assert saved_steps(tmp_path / "run") == [len(read_metrics(tmp_path / "run"))]
    (tmp_path / "reward.py").write_text(REWARD.format(marker="/absent"))
    status, text = command("train", *keys)
    assert status == 0 and "reward.py has been edited" in text
    trained = [pandas.read_parquet(tmp_path / f"rollouts/{step}.parquet").row.unique() for step in range(1, 5)]
    assert sorted(row for rows in trained for row in rows) == list(range(8))


def test_a_full_disk_under_the_rollouts_costs_no_training(command, tiny, tmp_path, monkeypatch):
    import pyarrow.parquet

    def write_table(table, path, write=pyarrow.parquet.write_table, **options):
        if "1.parquet" not in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(table, path, **options)

    monkeypatch.setattr(pyarrow.parquet, "write_table", write_table)
    status, text = command("train", *tiny_overrides(tiny(), tmp_path), f"trainer.rollout_data_dir={tmp_path}/rollouts")
    assert status == 1 and "trainer.rollout_data_dir: No space left on device" in text
    assert saved_steps(tmp_path / "run") == [1]


def test_the_clock_keeps_its_last_checkpoint_and_prunes_no_other(command, tiny, tmp_path):
    keys = [*sft_keys(tiny(), tmp_path), "trainer={total_training_steps:7,save_interval_s:1e-6}"]
    status, text = command("train", *keys, "trainer={save_freq:3,max_actor_ckpt_to_keep:2,stop_after_step:5}")
    assert status == 0 and all(f"saved {tmp_path}/run/global_step_{step}" in text for step in range(1, 6))
    assert saved_steps(tmp_path / "run") == [3, 5]
    assert command("train", *keys, "trainer.max_actor_ckpt_to_keep=2").status == 0
    assert saved_steps(tmp_path / "run") == [3, 5, 7]
