"""Whole runs with what verl's scripts ask for, with mixes and curricula, and validation alone."""

import json
import os

import pytest
import torch

from tests.data.support import THREE_TO_ONE, write_mix
from tests.flows.support import recorded
from tests.support import oracle
from tests.support.runs import megatron, on_workers, read_metrics, tiny_run, train, train_recipe

PARTS = """
def compute_score(data_source, solution_str, ground_truth):
    capitals = sum(character.isupper() for character in solution_str) / 4
    is_easy = int(ground_truth) < 3
    return {"score": 1 if is_easy else capitals, "acc": is_easy, "capitals": capitals, "length": len(solution_str)}
"""
RECORDING = """
import json

class Recording:
    def __init__(self, rows, state, config):
        self.path = config.custom["log"]
    def next_row(self, usual):
        return usual()
    def observe(self, results):
        with open(self.path, "a") as file:
            file.writelines(json.dumps([each.row, each.is_solved, len(each.scores)]) + "\\n" for each in results)
"""


@pytest.fixture
def mixed(tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    reward = f"reward.custom_reward_function.path={tmp_path / 'parts.py'}"
    return [write_mix(tmp_path / "mix.jsonl"), THREE_TO_ONE, reward, "data.max_response_length=6"]


@pytest.mark.slow
def test_the_token_baseline_at_tp2_with_reinforce_on_shuffled_mini_batches(shells, tiny, tmp_path):
    keys = [
        megatron("actor", tp=2),
        "algorithm.adv_estimator=optimal_token_baseline",
        "algorithm.rollout_correction={bypass_mode:true,loss_type:reinforce,rollout_is:token}",
        "algorithm.rollout_correction={rollout_rs:'token_k1,seq_max_k2',rollout_rs_threshold:'0.5_2.0,1'}",
        "actor={shuffle:true,ppo_epochs:3,ppo_mini_batch_size:2,skip_zero_advantages:false}",
        "rollout.temperature=0.7",
        "trainer.total_training_steps=1",
        "+ray_kwargs.ray_init.runtime_env.env_vars.MY_SETTING=7",
    ]
    with tiny_run(shells, tiny(), tmp_path, *keys) as run:
        optimizations = recorded(run.actor, "_optimize")
        run.setup.flow(run)
        assert on_workers(run.actor, lambda worker: os.environ.pop("MY_SETTING")) == ["7", "7"]
    mini_batches = [rows for rows, _ in optimizations[0][1]]
    orders = [tuple(torch.cat([rows["group"][::4] for rows in mini_batches[n : n + 2]]).tolist()) for n in (0, 2, 4)]
    assert all(sorted(order) == [0, 1, 2, 3] for order in orders) and len(set(orders)) > 1
    model = oracle.load(tiny())
    rows = mini_batches[0]
    for prompt, response, squares in zip(
        rows["prompts"].tolist(), rows["responses"].tolist(), rows["sum_pi_squared"].rows(), strict=True
    ):
        logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        torch.testing.assert_close(squares, (logits / 0.7).softmax(1).square().sum(1), rtol=1e-4, atol=0)
    (row,) = read_metrics(tmp_path / "run")
    assert row["actor/grad_norm"] > 0 and "actor/pg_clipfrac" not in row
    assert 0 < row["rollout_corr/rollout_is_mean"] != 1 and row["training/rollout_logprob_gap"] < 1e-4


def test_a_mix_with_gdpo_and_rests_resumes_exactly_and_validates_alone(shells, tiny, tmp_path, mixed):
    keys = [
        *mixed,
        f"data={{curriculum:rest_solved,val_files:'{tmp_path / 'mix.jsonl'}',val_max_samples:6}}",
        "algorithm={adv_estimator:gdpo,gdpo_reward_keys:[capitals,length]}",
        "actor.policy_loss.loss_mode=dppo_tv",
        "rollout.val_kwargs.temperature=1",
        f"trainer.validation_data_dir={tmp_path / 'run/copies'}",
        "trainer={total_training_steps:4,val_before_train:false,test_freq:2}",
    ]
    whole = train(shells, tiny(), tmp_path / "whole", *keys, "trainer.validation_data_dir=null")
    assert whole[0]["train-source/openai/gsm8k/share"] == 0.75
    assert whole[0]["train-source/openai/gsm8k/acc/mean"] > 0 == whole[-1]["train-source/openai/gsm8k/acc/mean"]
    assert whole[0]["train/no_signal_ratio"] >= whole[0]["reward/acc/mean"] > 0

    def results(row):
        return {name: value for name, value in row.items() if name.startswith(("train-source", "val-", "actor/"))}

    train(shells, tiny(), tmp_path, *keys, "trainer.stop_after_step=2")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*") if path.is_file()}
    train(shells, tiny(), tmp_path, *keys, "trainer.val_only=true")
    assert before == {path: path.stat().st_mtime_ns for path in before}
    (folder,) = (tmp_path / "run/val_only").iterdir()
    (validated,) = read_metrics(folder)
    assert validated["step"] == 2 and len(results(validated)) > 4 and not (folder / "final").exists()
    assert results(validated).items() <= results(whole[1]).items()

    resumed = train(shells, tiny(), tmp_path, *keys)
    assert [results(row) for row in resumed] == [pytest.approx(results(row), abs=1e-6) for row in whole]


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_curriculum_also_hears_of_the_groups_that_are_dropped(shells, tiny, tmp_path, mixed, staleness):
    (tmp_path / "recording.py").write_text(RECORDING)
    keys = [f"data.curriculum={tmp_path / 'recording.py'}:Recording", f"custom.log={tmp_path / 'heard.jsonl'}"]
    keys += ["algorithm.filter_groups.enable=true", f"algorithm.max_staleness={staleness}"]
    rows = train(shells, tiny(), tmp_path, *mixed, *keys, "trainer.total_training_steps=2")
    heard = [json.loads(line) for line in (tmp_path / "heard.jsonl").read_text().splitlines()]
    assert all(is_solved == (row < 3) and responses == 4 for row, is_solved, responses in heard)
    assert any(is_solved for _, is_solved, _ in heard) and len(heard) > 8
    assert all(row["reward/acc/mean"] == row["train/no_signal_ratio"] == 0 for row in rows)


def test_the_reasoning_gym_recipe_trains_two_steps(shells, tiny, tmp_path):
    rows = train_recipe(
        shells,
        "reasoning_gym",
        tiny(max_position_embeddings=512),
        tmp_path,
        "data.max_response_length=4",
        "rollout.n=2",
    )
    assert [row.get("train-source/reasoning_gym/chain_sum/share") for row in rows] == [None, 0.75, 0.75]
    assert rows[-1]["reward/errors"] == 0 and "val-core/reasoning_gym/chain_sum/acc/mean@1" in rows[-1]
