"""`megaflow train` on null GPUs, with the real Ray, Megatron and SGLang."""

import json
import math
import pickle

import pytest
import torch

from tests.emulated.launcher import on_null_gpu
from tests.emulated.support import (
    SHAPE,
    assert_sglang_holds,
    assert_trained,
    held_by_sglang,
    train_watched,
)
from tests.flows.support import OFFLOAD
from tests.models.support import AS_IN_VERL
from tests.support.runs import megatron, read_metrics, tiny_overrides, train, train_recipe, write_rows
from tests.tracking.support import again, assert_same_training, event_names

PPO = ["algorithm.adv_estimator=gae", "actor.use_kl_loss=true"]
ALGORITHMS = {"grpo": [], "ppo": PPO}
AHEAD = ["algorithm.max_staleness=1", "trainer.total_training_steps=3", "rollout.max_num_seqs=8"]
AHEAD += ["data.max_response_length=64", "actor.ppo_max_token_len_per_gpu=256", "rollout.n=2"]


def assert_every_matrix_moved(before, after):
    old = held_by_sglang(before)
    assert not [name for name, new in held_by_sglang(after).items() if new.ndim > 1 and torch.equal(new, old[name])]


def assert_sampled_ahead(rows, seen):
    """A response that was open at the sync of step 2 has tokens of both versions, and step 3 trains on older ones."""
    assert 2 in json.loads((seen / "versions.json").read_text())
    assert rows[2]["training/off_policy/staleness"] == 1


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("algorithm", "ahead", "tp"), [("grpo", [], 1), pytest.param("ppo", AHEAD, 2, marks=pytest.mark.slow)]
)
def test_a_shared_pool_releases_saves_and_resumes(tiny, tmp_path, algorithm, ahead, tp):
    """It begins on policy and with all memory on the card. It resumes with offloading, and may sample ahead."""
    model = tiny("qwen3", tie_word_embeddings=False, **SHAPE)
    seen = tmp_path / "seen"
    keys = [
        *ALGORITHMS[algorithm],
        *(megatron(role, tp=tp) for role in ("actor", "critic", "ref")),
        f"rollout.tensor_model_parallel_size={tp}",
        f"trainer.n_gpus_per_node={tp}",
    ]
    assert len(train_watched(model, tmp_path, *keys, "trainer.stop_after_step=1")) == 1
    assert_sglang_holds(model, seen / "start-0", tp=tp)
    assert_every_matrix_moved(seen / "start-0", seen / "1")

    keys += [f"{role}.megatron={OFFLOAD}" for role in ("actor", "critic")] + ["ref.megatron.param_offload=true"]
    rows = train_watched(model, tmp_path, *keys, *ahead)
    for rank in range(tp):
        resumed = held_by_sglang(seen / "start-1", rank)
        torch.testing.assert_close(resumed, held_by_sglang(seen / "1", rank), rtol=0, atol=0)
    assert_every_matrix_moved(seen / "1", seen / "2")
    last = seen / ("3" if ahead else "2")
    assert_sglang_holds(tmp_path / "run/final", last, tp=tp)
    assert_trained(rows, last, algorithm)
    if ahead:
        assert_sampled_ahead(rows, seen)
    processes = json.loads((seen / "2/processes.json").read_text())
    assert processes["released"] == [["kv_cache"]]  # the weights came back for the sync
    assert all(counters["pinned_bytes"] > 2**19 for ranks in processes["trainers"].values() for counters in ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "ahead"),
    [
        ("grpo", AHEAD),
        ("ppo", []),
        ("grpo", [*AHEAD, "rollout.at_sync=keep_cache"]),
    ],
)
def test_separate_pools_train_experts(tiny, tmp_path, algorithm, ahead):
    model = tiny("qwen3_moe", moe_intermediate_size=128, **SHAPE)
    seen = tmp_path / "seen"
    keys = [megatron("actor", ep=2), "placement.pools={actor:2,rollout:1}", "trainer.n_gpus_per_node=3"]
    keys += [
        "global_profiler.steps=[2]",
        "actor.profiler={enable:true,tool:torch_memory}",
        "rollout.profiler.tool=torch",
    ]
    rows = train_watched(model, tmp_path, *ALGORITHMS[algorithm], *keys, *ahead)
    snapshot = pickle.loads((tmp_path / "run/profile/step_2/actor_rank0.pickle").read_bytes())
    frames = [frame for event in snapshot["device_traces"][0] for frame in event.get("frames", ())]
    assert snapshot["segments"] and any(frame["filename"].endswith("megatron/experts.py") for frame in frames)
    assert event_names(tmp_path / "run/profile/step_2/rollout_rank0.json.gz")["aten::linear"]
    assert_sglang_holds(model, seen / "start-0", tp=1)
    assert_every_matrix_moved(seen / "1", seen / "2")
    last = seen / ("3" if ahead else "2")
    assert_sglang_holds(tmp_path / "run/final", last, tp=1)
    assert_trained(rows, last, algorithm)
    if ahead:
        assert_sampled_ahead(rows, seen)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_rollouts_from_a_cpu_train_to_the_same_weights_with_a_changed_rope_and_a_token_baseline(shells, tiny, tmp_path):
    """The saved log-probs are real ones, so here the gap is checked too."""
    model = tiny("qwen2", num_hidden_layers=2)
    keys = [AS_IN_VERL, "algorithm.adv_estimator=optimal_token_baseline", "model.dtype=fp32"]
    keys += ["algorithm.rollout_correction={bypass_mode:true,loss_type:reinforce,rollout_is:token}"]
    keys += ["trainer.total_training_steps=2", f"trainer.rollout_data_dir={tmp_path / 'saved'}"]
    first = train(shells, model, tmp_path, *keys)
    keys += [*again(tmp_path), "trainer={device:cuda,n_gpus_per_node:1}"]
    assert "1 GPU(s)" in on_null_gpu("megaflow", "train", *tiny_overrides(model, tmp_path), *keys)
    replayed = read_metrics(tmp_path / "again")
    assert_same_training(first, replayed, tmp_path, atol=1e-5)
    assert all(row["training/rollout_logprob_gap"] < 1e-4 for row in replayed)


ASKS_THE_JUDGE = """
async def compute_score(data_source, solution_str, ground_truth, judge):
    await judge.ask(solution_str, max_tokens=2)
    return sum(map(ord, solution_str)) % 5
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_lora_a_teacher_and_a_judge_take_turns_on_one_card(tiny, tmp_path):
    """Whatever SGLang has released is back before it samples: the merged weights, and the judge's own."""
    model = tiny("qwen3", tie_word_embeddings=False, **SHAPE)
    judge = tiny("qwen3", tie_word_embeddings=False, **SHAPE | dict(intermediate_size=128))
    (tmp_path / "asks.py").write_text(ASKS_THE_JUDGE)
    keys = ["model.lora.rank=4", "actor.use_kl_loss=true", "actor.optim.lr=1e-2", "trainer.n_gpus_per_node=1"]
    keys += ["distillation={enabled:true,distillation_loss:{loss_mode:reverse_kl_exact}}"]
    keys += [f"distillation.teacher_models.teacher_model.model_path={judge}"]
    keys += [f"judge={{model_path:'{judge}',max_num_seqs:8}}", "reward.max_error_share=0"]
    rows = train_watched(model, tmp_path, *keys, f"reward.custom_reward_function.path={tmp_path / 'asks.py'}")
    seen = tmp_path / "seen"
    assert_sglang_holds(model, seen / "start-0", tp=1)
    assert_sglang_holds(tmp_path / "run/final", seen / "2", tp=1)
    assert_sglang_holds(judge, seen / "2/judge", tp=1)
    assert rows[0]["actor/kl_loss"] < 1e-4 < rows[1]["actor/kl_loss"] and rows[1]["distillation/loss"] > 0


@pytest.mark.slow
def test_sft_at_tp2_and_at_pp2_follows_the_cpu(shells, tiny, tmp_path):
    model = tiny("qwen3", num_hidden_layers=2)
    keys = ["model.dtype=bf16", "data.train_batch_size=2", "data.val_files=null", "actor.optim.lr=3e-3"]
    keys += ["trainer.total_training_steps=5"]
    on_cpu = train_recipe(shells, "sft", model, tmp_path / "cpu", *keys)
    losses = [row["train/loss"] for row in on_cpu]
    assert losses[-1] < 0.9 * losses[0]  # so a run that learnt nothing could not follow it

    for name, layout in {"tp": megatron("actor", tp=2), "pp": megatron("actor", pp=2)}.items():
        place = [f"model.path={model}", f"trainer.default_local_dir={tmp_path / name}"]
        on_null_gpu("megaflow", "train", "sft", *place, *keys, layout, "trainer={device:cuda,n_gpus_per_node:2}")
        assert [row["train/loss"] for row in read_metrics(tmp_path / name)] == pytest.approx(losses, rel=0.02)


@pytest.mark.slow
def test_generate_samples_on_every_gpu_here(tiny, tmp_path):
    keys = [f"model.path={tiny('qwen3', **SHAPE)}", f"data.path={write_rows(tmp_path / 'in.jsonl', ['1+1=', '2+2='])}"]
    keys += [f"data.output_path={tmp_path / 'out.jsonl'}", "data.max_response_length=4", "rollout.n=3"]
    assert "2 SGLang replica(s) on GPUs" in on_null_gpu("megaflow", "generate", *keys, CUDA_VISIBLE_DEVICES="0,1")
    assert [len(json.loads(line)["responses"]) for line in (tmp_path / "out.jsonl").open()] == [3, 3]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_quickstart_runs(tmp_path):
    """One prompt's samples may all earn the same, so the entropy gives the gradient."""
    keys = ["trainer.total_training_steps=1", "actor.entropy_coeff=0.01"]
    keys += ["data.train_batch_size=1", "trainer.n_gpus_per_node=1", f"trainer.default_local_dir={tmp_path}"]
    assert "1 GPU(s)" in on_null_gpu("megaflow", "train", "quickstart", *keys, timeout=3500)
    before, step = read_metrics(tmp_path)
    assert "val-core/addition/acc/mean@1" in before
    assert 0 < step["actor/grad_norm"] < math.inf
    assert (tmp_path / "final/config.json").exists()
