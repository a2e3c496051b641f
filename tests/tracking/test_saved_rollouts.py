"""Saved rollouts, and training on them again with no sampler."""

import json
import shutil
from datetime import date
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest
import torch

from megaflow.batch import Batch, Ragged
from megaflow.data.batch_files import read_batch, write_batch
from megaflow.errors import RunError, UserError
from megaflow.experience.saved import SavedRollouts
from tests.agents.support import write
from tests.asynchrony.support import GAP, SEPARATE
from tests.replay.support import AGENT, R3
from tests.support import oracle
from tests.support.runs import megatron, tiny_overrides, tiny_run, tiny_setup, train, write_rows
from tests.tracking.support import again, assert_same_training

TWO_STEPS = "trainer.total_training_steps=2"
CHANGING_REWARD = "import time\ndef compute_score(data_source, solution_str, ground_truth): return time.time_ns() % 997"


def train_again(shells, model, folder, *keys):
    with tiny_run(shells, model, folder, *keys, *again(folder)) as run:
        assert "rollout" not in [role.name for role in run.roles]
        run.setup.flow(run)
        return run.folder.history()


def test_saved_rollouts_hold_the_tokens_and_train_to_the_same_weights(shells, tiny, tmp_path):
    (tmp_path / "changing.py").write_text(CHANGING_REWARD)
    keys = [TWO_STEPS, f"trainer.rollout_data_dir={tmp_path / 'saved'}", "actor.ppo_mini_batch_size=2", SEPARATE]
    keys += [f"reward.custom_reward_function.path={tmp_path / 'changing.py'}", "actor.use_kl_loss=true"]
    keys += [f"data.val_files={write_rows(tmp_path / 'val.jsonl', ['9+9='])}", "trainer.val_before_train=false"]
    first = train(shells, tiny(), tmp_path, *keys)

    rows = pyarrow.parquet.read_table(tmp_path / "saved/1.parquet").to_pylist()
    records = [json.loads(line) for line in (tmp_path / "saved/1.jsonl").open()]
    model = oracle.load(tiny())
    for row, record in zip(rows, records, strict=True):
        log_probs, _ = oracle.score(model, row["prompts"], row["responses"])
        assert row["rollout_log_probs"] == pytest.approx(log_probs.tolist(), abs=1e-4)
        scores = torch.tensor([other["score"] for other in rows if other["group"] == row["group"]])
        advantage = float((row["score"] - scores.mean()) / scores.std())
        assert [*row["advantages"], record["advantage"]] == pytest.approx([advantage] * (len(log_probs) + 1), abs=1e-4)
        assert row["status"] == record["status"] == ("truncated" if row["truncated"] else "completed")
        assert (row["data_source"], row["group"]) == ("toy", record["group"]) and record["data_source"] == "toy"

    saved = {path: path.stat().st_mtime_ns for path in (tmp_path / "saved").iterdir()}
    replayed = train_again(shells, tiny(), tmp_path, *keys)
    assert_same_training(first, replayed, tmp_path)
    assert all(row[GAP] < 1e-4 and "timing_s/gen" not in row for row in replayed)
    assert saved == {path: path.stat().st_mtime_ns for path in (tmp_path / "saved").iterdir()}

    # At another rate, the second step's responses are no longer the policy's. They are saved all the same.
    keys += [*again(tmp_path), "actor.optim.lr=0.05", f"trainer.default_local_dir={tmp_path / 'faster'}"]
    with pytest.raises(RunError, match=r"(?s)step 2: .*only its first step is on policy"):
        train(shells, tiny(), tmp_path, *keys, f"trainer.rollout_data_dir={tmp_path / 'copies'}")
    assert read_batch(tmp_path / "copies/2.parquet")["responses"].tolist() == (
        read_batch(tmp_path / "saved/2.parquet")["responses"].tolist()
    )


@pytest.mark.slow
def test_stale_episodes_with_routes_train_again_at_another_layout(shells, tiny, tmp_path):
    keys = [R3, f"rollout.agent.function={write(tmp_path / 'agent.py', AGENT)}:solve", "algorithm.max_staleness=1"]
    keys += ["data.max_response_length=64", "actor.ppo_max_token_len_per_gpu=256", "data.train_batch_size=2"]
    keys += [f"trainer.rollout_data_dir={tmp_path / 'saved'}"]
    first = train(shells, tiny("qwen3_moe"), tmp_path, *keys)
    assert max(row["training/off_policy/staleness"] for row in first) == 1
    replayed = train_again(shells, tiny("qwen3_moe"), tmp_path, *keys, megatron("actor", ep=2))
    assert_same_training(first, replayed, tmp_path, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        ["algorithm.adv_estimator=remax"],
        ["algorithm.adv_estimator=gae", "algorithm.use_kl_in_reward=true"],
        ["algorithm.filter_groups.enable=true", "algorithm.one_step_off_policy=true", SEPARATE],
        ["model.lora.rank=4", "actor.use_kl_loss=true"],
    ],
    ids=lambda keys: keys[0],
)
def test_a_later_step_trains_again_from_the_checkpoint_before_it(shells, tiny, tmp_path, keys):
    keys = [*keys, f"trainer.rollout_data_dir={tmp_path / 'saved'}", "trainer.save_freq=1"]
    first = train(shells, tiny(), tmp_path, *keys)
    (tmp_path / "saved/1.parquet").unlink()
    resume = f"trainer={{resume_mode:resume_path,resume_from_path:'{tmp_path / 'run/global_step_1'}'}}"
    assert_same_training(first, train_again(shells, tiny(), tmp_path, *keys, resume), tmp_path)


def test_a_folder_never_mixes_histories_and_an_unscored_step_is_not_trained_on(shells, tiny, tmp_path):
    saved = tmp_path / "saved"
    keys = [f"trainer.rollout_data_dir={saved}", "trainer.save_freq=1"]
    train(shells, tiny(), tmp_path, *keys)
    before = {path.name: path.read_bytes() for path in saved.iterdir()}
    (tmp_path / "failing.py").write_text("def compute_score(data_source, solution_str, ground_truth): raise OSError")
    resume = f"trainer={{resume_mode:resume_path,resume_from_path:'{tmp_path / 'run/global_step_1'}'}}"
    with pytest.raises(RunError, match="OSError"):
        train(shells, tiny(), tmp_path, *keys, resume, f"reward.custom_reward_function.path={tmp_path / 'failing.py'}")
    assert {path.name for path in saved.iterdir()} == {"1.jsonl", "1.parquet", "2.unscored.parquet", "replaced_1"}
    assert {path.name: path.read_bytes() for path in [*saved.glob("1.*"), *saved.glob("*/*")]} == before

    edited = shutil.copytree(saved, tmp_path / "edited")
    config = tiny_setup(tiny(), tmp_path, *keys, f"trainer.rollouts_from={edited}").config
    assert (config.trainer.stop_after_step, config.trainer.rollout_data_dir) == (1, None)


@pytest.mark.quick
def test_every_kind_of_column_comes_back(tmp_path):
    routes = Ragged(torch.arange(18, dtype=torch.uint8).view(3, 2, 3), [2, 0, 1])
    batch = Batch(
        routes=routes,
        mask=routes.like(torch.tensor([True, False, True])),
        seed=torch.tensor([2**62 + 1, 0, -1]),
        text=["", "答\n", "null"],
        broken=["half an emoji: \ud83d", "", ""],
        truth=["7", 7, {"a": [None, 0.1]}],
    )
    write_batch(tmp_path / "batch.parquet", batch)
    back = read_batch(tmp_path / "batch.parquet")
    assert (back["text"], back["truth"], back["routes"].lengths) == (batch["text"], batch["truth"], [2, 0, 1])
    assert back["broken"] == batch["broken"]
    for name in "routes", "mask":
        torch.testing.assert_close(back[name].values, batch[name].values, rtol=0, atol=0)
    torch.testing.assert_close(back["seed"], batch["seed"], rtol=0, atol=0)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["trainer.rollouts_from=/absent"], "has no file such as 1.parquet"),
        (["flow=sft"], "flow=sft samples nothing"),
        (["trainer.val_only=true"], "val_only needs a sampler"),
    ],
)
def test_plan_refuses_what_cannot_train_on_saved_rollouts(plan, tiny, tmp_path, keys, cause):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/1.parquet").touch()
    status, facts = plan(*tiny_overrides(tiny(), tmp_path), *again(tmp_path), *keys)
    assert status == 2 and cause in facts["faults"][0]


@pytest.mark.quick
def test_a_run_ends_with_the_saved_steps_and_does_not_start_on_a_gap_in_them(plan, tiny, tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/2.parquet").touch()
    status, text = plan(*tiny_overrides(tiny(), tmp_path), *again(tmp_path), as_json=False)
    assert status == 2 and "4 prompts x 4 = 16 responses" in text and "has no 1.parquet for step 1" in text
    (tmp_path / "again/final").mkdir(parents=True)
    assert tiny_setup(tiny(), tmp_path, *again(tmp_path)).config.trainer.stop_after_step == 2
    with pytest.raises(UserError, match=r"has no 1\.parquet for step 1"):
        train(None, tiny(), tmp_path, *again(tmp_path), "trainer.resume_mode=disable")
    assert (tmp_path / "again/final").exists()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda batch: batch.without("score"), "lacks the column.* score"),
        (lambda batch: batch.select([]), "has no rows"),
        (lambda batch: batch.join(responses=Ragged.of([[1, 2, 3]])), "a value for each token"),
        (lambda batch: batch.join(prompts=Ragged.of([[10**6]])), "token ids that are not among"),
        (lambda batch: None, "cannot read the saved rollouts"),
    ],
)
def test_a_file_that_was_edited_wrongly_is_named(tiny, tmp_path, change, cause):
    ids = Ragged.of([[1, 2]])
    numbers = dict.fromkeys(("group", "weights_version", "truncated", "score"), torch.zeros(1))
    tokens = dict.fromkeys(("prompts", "responses", "response_mask", "rollout_log_probs"), ids)
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/1.parquet").write_bytes(b"PAR1")
    if (batch := change(Batch(**numbers, **tokens, verdict=[{}]))) is not None:
        write_batch(tmp_path / "saved/1.parquet", batch)
    setup = tiny_setup(tiny(), tmp_path, *again(tmp_path))
    with pytest.raises(UserError, match=cause):
        SavedRollouts(None, SimpleNamespace(config=setup.config, model=setup.models["actor"])).sample(Batch(), 1)


@pytest.mark.quick
def test_what_json_cannot_hold_is_kept_as_text(tmp_path):
    verdict = {"counts": {np.int64(3): np.arange(2), (1, 2): date(2020, 2, 1), None: (np.float32(0.5), True)}}
    write_batch(tmp_path / "1.parquet", Batch(verdict=[verdict]))
    expected = {"counts": {"3": [0, 1], "(1, 2)": "2020-02-01", "null": [0.5, True]}}
    assert read_batch(tmp_path / "1.parquet")["verdict"] == [expected]


@pytest.mark.quick
def test_keys_with_the_same_text_stay_apart(tmp_path):
    write_batch(tmp_path / "1.parquet", Batch(verdict=[{date(2020, 2, 1): 1, "2020-02-01": 2, 3: 4, "3": 5}]))
    expected = {"2020-02-01 (date)": 1, "2020-02-01": 2, "3 (int)": 4, "3": 5}
    assert read_batch(tmp_path / "1.parquet")["verdict"] == [expected]
