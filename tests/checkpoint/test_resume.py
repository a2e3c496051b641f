"""Stopping and resuming whole PPO runs, with a critic, a reference, an adaptive KL and a schedule."""

import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from megaflow.cli import main
from megaflow.errors import RunError, UserError
from megaflow.flows.rl import rl
from tests.checkpoint.support import FORMAT_1
from tests.flows import ppo_oracle
from tests.flows.support import GAP, assert_same_course, assert_same_model
from tests.support import oracle
from tests.support.runs import megatron, on_workers, read_metrics, tiny_overrides, tiny_run, train, write_rows

NOISY_REWARD = """
import random

def compute_score(data_source, solution_str, ground_truth):
    return sum(character.isupper() for character in solution_str) / 4 + random.random() / 10
"""


@pytest.fixture(scope="module")
def ppo(tmp_path_factory):
    """Four steps of two batches an epoch."""
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "reward.py").write_text(NOISY_REWARD)
    return [
        *ppo_oracle.OVERRIDES,
        f"reward.custom_reward_function.path={folder / 'reward.py'}",
        f"data.val_files={write_rows(folder / 'val.jsonl', ['9+9=', 'ab'])}",
        "actor.optim={lr_warmup_steps:1,lr_warmup_init:1e-4,lr_decay_style:cosine}",
        "trainer.total_training_steps=4",
    ]


@pytest.fixture
def unbroken(shells, tiny, tmp_path_factory, ppo, cache=[]):  # noqa: B006
    """The folder of a run that saved at every step."""
    if not cache:
        cache.append(tmp_path_factory.mktemp("unbroken") / "run")
        train(shells, tiny("qwen3"), cache[0].parent, *ppo, "trainer.save_freq=1")
    return cache[0]


def assert_identical(run, expected):
    def results(folder):
        rows = read_metrics(folder)
        return [{k: v for k, v in row.items() if not k.startswith(("timing_", "perf/", GAP))} for row in rows]

    assert results(run) == results(expected)
    torch.testing.assert_close(
        *(load_file(folder / "final/model.safetensors") for folder in (run, expected)), rtol=0, atol=0
    )
    assert all(row[GAP] < 1e-4 for row in read_metrics(run)[1:]), "the engine should start from the resumed weights"


def test_stopping_after_every_step_gives_the_unbroken_run(shells, tiny, tmp_path, ppo, unbroken):
    for step in 1, 2, 3:
        train(shells, tiny("qwen3"), tmp_path, *ppo, f"trainer={{stop_after_step:{step},max_actor_ckpt_to_keep:1}}")
        assert [path.name for path in (tmp_path / "run").glob("global_step_*")] == [f"global_step_{step}"]
        assert (tmp_path / "run/latest_checkpointed_iteration.txt").read_text() == str(step)
        assert not (tmp_path / "run/final").exists()
    train(shells, tiny("qwen3"), tmp_path, *ppo)
    assert_identical(tmp_path / "run", unbroken)


def test_a_failed_last_validation_costs_no_training(shells, tiny, tmp_path, ppo):
    options = [*ppo, "trainer={total_training_steps:1,val_before_train:false,save_freq:1,best_metric:misspelt}"]
    with pytest.raises(UserError, match="not one of the validation metrics: val-core/toy/acc/mean@1"):
        train(shells, tiny("qwen3"), tmp_path, *options)
    assert (tmp_path / "run/final/config.json").exists() and (tmp_path / "run/global_step_1/megaflow.json").exists()


def test_resuming_at_other_layouts_gives_the_unbroken_run(shells, tiny, tmp_path, ppo, unbroken, capsys):
    first = [megatron("actor", tp=2), megatron("critic", pp=2), "trainer.stop_after_step=2"]
    offload = "{param_offload:true,grad_offload:true,optimizer_offload:true}"
    train(shells, tiny("qwen3"), tmp_path, *ppo, *first, f"actor.megatron={offload}", "rollout.free_cache_engine=true")
    second = [
        megatron("actor", pp=2),
        "trainer.save_freq=1",
        f"critic.megatron={offload}",
        "rollout.free_cache_engine=true",
    ]
    run = train(shells, tiny("qwen3"), tmp_path, *ppo, *second)
    assert "actor.megatron.tensor_model_parallel_size from 2 to 1" in capsys.readouterr().err
    assert_same_course(run, read_metrics(unbroken))
    assert_same_model(tmp_path / "run/final", oracle.load(unbroken / "final"))


def die_while_saving(worker):
    from torch.distributed.checkpoint import FileSystemWriter

    FileSystemWriter.finish = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_rank_killed_in_a_save_costs_only_that_step(shells, tiny, tmp_path, ppo, unbroken, capsys):
    """The actor's folder is whole by then, and the critic's tensors are written but not their index."""
    options = [*ppo, "trainer={save_freq:1,max_actor_ckpt_to_keep:1}"]
    with pytest.raises(RunError, match=r"critic worker 0 on .* died"):
        with tiny_run(shells, tiny("qwen3"), tmp_path, *options) as run:
            update = run.critic.update

            def sabotaged(batch, step):
                if step == 2:
                    on_workers(run.critic, die_while_saving)
                return update(batch, step)

            run.critic.update = sabotaged
            rl(run)
    assert (tmp_path / "run/global_step_2/actor/megaflow.json").exists()
    with (tmp_path / "run/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "cut')
    train(shells, tiny("qwen3"), tmp_path, *options)
    output = capsys.readouterr()
    assert "resuming after step 1" in output.out and "global_step_2 has no megaflow.json" in output.err
    assert_identical(tmp_path / "run", unbroken)


@pytest.mark.slow
def test_going_back_sets_later_results_aside(shells, tiny, tmp_path, ppo, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    (link := tmp_path / "link").symlink_to(run / "global_step_2")
    best = "trainer={best_metric:val-core/toy/acc/mean@1,save_freq:1,max_actor_ckpt_to_keep:1}"
    rows = train(
        shells,
        tiny("qwen3"),
        tmp_path,
        *ppo,
        best,
        f"trainer={{resume_mode:resume_path,resume_from_path:{link}}}",
    )
    assert {"global_step_3", "global_step_4", "final", "metrics.jsonl"} <= set(os.listdir(run / "replaced_1"))
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4]
    winner = max(rows[3:], key=lambda row: row["val-core/toy/acc/mean@1"])["step"]
    assert (run / "best_checkpointed_iteration.txt").read_text() == str(winner)
    assert {path.name for path in run.glob("global_step_*")} == {f"global_step_{winner}", "global_step_4"}
    torch.testing.assert_close(*(load_file(f / "final/model.safetensors") for f in (run, unbroken)), rtol=0, atol=0)


def test_weights_only_starts_a_new_schedule_and_sets_the_old_run_aside(shells, tiny, tmp_path, ppo, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    overrides = [*ppo, "trainer={resume_mode:disable,total_training_steps:1}"]
    before, first = train(shells, unbroken / "global_step_4", tmp_path, *overrides)
    assert (first["step"], first["actor/lr"]) == (1, 1e-4) and abs(first["actor/reward_kl_penalty"]) < 1e-6
    assert (run / "samples/val_0.jsonl").read_text().count('"output"') == 2 and before["step"] == 0
    assert read_metrics(run / "replaced_1") == read_metrics(unbroken) and not list(run.glob("global_step_*"))
    moved = load_file(run / "final/model.safetensors"), load_file(unbroken / "final/model.safetensors")
    torch.testing.assert_close(*moved, rtol=0, atol=5e-4)  # four updates at a rate of 1e-4


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        ([], 0, "this run is finished"),
        (["trainer={total_training_steps:9,stop_after_step:3}"], 0, "raise or remove trainer.stop_after_step"),
        (["trainer.total_training_steps=9", "model.dtype=bf16"], 2, "to start from just its weights"),
        (["trainer.total_training_steps=9", "algorithm.adv_estimator=grpo"], 2, "has a critic, but not both"),
        (["trainer.total_training_steps=9", "model.path=LLAMA"], 2, "is another model"),
        (["trainer={resume_mode:resume_path,resume_from_path:RUN/global_step_1/actor}"], 2, "give it as model.path"),
        (["trainer={resume_mode:resume_path,resume_from_path:RUN/global_step_7}"], 2, "is not a folder"),
        (["trainer.resume_mode=disable", "model.path=RUN/final"], 2, "would replace it"),
        (["trainer.total_training_steps=9", "model.path=RUN/global_step_2"], 2, "would replace it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_starting_again_where_there_is_nothing_to_resume(
    tiny, tmp_path, ppo, unbroken, capsys, overrides, status, message
):
    run = shutil.copytree(unbroken, tmp_path / "run")
    overrides = [text.replace("RUN", str(run)).replace("LLAMA", str(tiny())) for text in overrides]
    assert main(["train", *tiny_overrides(tiny("qwen3"), tmp_path), *ppo, *overrides]) == status
    assert message in "".join(capsys.readouterr())
    assert sorted(os.listdir(run)) == sorted(os.listdir(unbroken)) and read_metrics(run) == read_metrics(unbroken)


def test_a_stored_run_of_format_1_still_resumes(shells, tmp_path):
    """`format_1` is kept as it was written, by `write_format_1.py`. Never write it again."""
    from tests.checkpoint.write_format_1 import OVERRIDES

    shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    rows = train(shells, FORMAT_1 / "model", tmp_path, *OVERRIDES)
    for row, stored in zip(rows, read_metrics(FORMAT_1 / "expected"), strict=True):
        names = [name for name in stored if name.startswith(("actor/", "critic/", "step"))]
        assert {name: row[name] for name in names} == pytest.approx({n: stored[n] for n in names}, rel=1e-4, abs=1e-6)
    assert_same_model(tmp_path / "run/final", oracle.load(FORMAT_1 / "expected/final"))
