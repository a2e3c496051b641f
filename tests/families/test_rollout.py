"""Each family samples as in transformers, from weights that came by the direct sync, and trains with GRPO."""

import json
import shutil

import pytest
import torch

from megaflow.engines.sglang.settings import Sampling
from megaflow.roles.rollout_worker import RolloutWorker
from tests.rollout.test_sampling import oracle_log_probs, prompts
from tests.support import oracle
from tests.support.models import OTHER_FAMILIES
from tests.support.runs import megatron, read_metrics, tiny_run, train, write_rows

DENSE = ("qwen3_5", "qwen3_5_text", "gemma3", "gemma3_text")
IN_CI = ("qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm4_moe", "gemma3", "gpt_oss")
# Longer than every window, and than a chunk of the delta net.
LONG_PROMPT = [3 + 7 * n % 90 for n in range(70)]
KEYS = ["data.max_prompt_length=80", "actor.ppo_max_token_len_per_gpu=128", "trainer.total_training_steps=2"]


def rollout(tp=1, ep=1, dp=1):
    return f"rollout={{tensor_model_parallel_size:{tp},expert_parallel_size:{ep},data_parallel_size:{dp}}}"


def assert_no_gap(rows):
    assert all(row["actor/grad_norm"] > 0 for row in rows)
    assert all(row["training/rollout_logprob_gap"] < 1e-4 for row in rows)


def train_and_compare(shells, model, folder, *overrides):
    """After GRPO, SGLang has to hold what its own loader makes of the export, and to sample as transformers does."""
    rows = write_rows(folder / "long.jsonl", ["1+1=", "2+2=", "7", "12345" * 15])  # the longest sets SGLang's context
    with tiny_run(shells, model, folder, f"data.train_files={rows}", *KEYS, *overrides) as run:
        run.setup.flow(run)
        run.rollout.load_weights(run.actor).result()
        # Groups, a prompt that continues a cached one, and a lone request, for which other DP groups have no work.
        batches = [prompts(LONG_PROMPT, [5, 6], n=3), prompts([*LONG_PROMPT, 9, 8, 7], [4], [6] * 11), prompts([9, 9])]
        sampled = [run.rollout.generate(batch, Sampling(10), 1).result() for batch in batches]
        run.rollout.group.call(RolloutWorker.verify, folder / "run/final").result()
    assert_no_gap(read_metrics(folder / "run"))
    trained = oracle.load(folder / "run/final")
    for batch in sampled:
        torch.testing.assert_close(
            batch["rollout_log_probs"].values, oracle_log_probs(trained, batch), rtol=0, atol=1e-5
        )
    return sampled


@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=[] if family in IN_CI else [pytest.mark.slow]) for family in OTHER_FAMILIES]
)
def test_after_grpo_sglang_at_tp2_equals_transformers(shells, tiny, tmp_path, family):
    train_and_compare(shells, tiny(family), tmp_path, rollout(tp=2), "placement.pools={actor:1,rollout:2}")


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_grpo_resumes_at_another_layout(shells, tiny, tmp_path, family):
    ep = 1 if family in DENSE else 2
    before = train(shells, tiny(family), tmp_path, megatron("actor", tp=2), rollout(), "trainer.stop_after_step=2")
    rows = train(shells, tiny(family), tmp_path, megatron("actor", pp=2 // ep, ep=ep), rollout(tp=2, ep=ep))
    assert rows[:2] == before
    assert [row["training/global_step"] for row in rows] == [1, 2, 3]
    assert_no_gap(rows)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", dict(sliding_window=5)),
        pytest.param(
            "qwen2", dict(use_sliding_window=True, sliding_window=5, max_window_layers=2), marks=pytest.mark.slow
        ),
        pytest.param(
            "qwen3", dict(use_sliding_window=True, sliding_window=7, max_window_layers=1), marks=pytest.mark.slow
        ),
        pytest.param("qwen3_moe", dict(use_sliding_window=True, sliding_window=5), marks=pytest.mark.slow),
        pytest.param("mixtral", dict(sliding_window=5), marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sglang_honours_the_windows_that_its_own_classes_ignore(shells, tiny, tmp_path, family, changes):
    train_and_compare(shells, tiny(family, **changes), tmp_path)


OTHER_ROPE = dict(rope_type="default", rope_theta=50.0, partial_rotary_factor=0.5)
LATE_ATTENTION = dict(layer_types=["linear_attention"] * 2 + ["full_attention", "linear_attention"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", dict(tie_word_embeddings=False)),
        ("qwen3_next", LATE_ATTENTION | dict(rope_parameters=OTHER_ROPE, tie_word_embeddings=True)),
        ("qwen3_5_moe", LATE_ATTENTION | dict(rope_parameters=OTHER_ROPE, tie_word_embeddings=True)),
        ("glm4_moe", dict(rope_parameters=OTHER_ROPE, attention_bias=False, use_qk_norm=False)),
        ("glm4_moe_lite", dict(rms_norm_eps=1e-2, mlp_layer_types=["dense", "dense", "sparse", "sparse"])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sglang_follows_settings_that_the_releases_do_not_have(shells, tiny, tmp_path, family, changes):
    train_and_compare(shells, tiny(family, **changes), tmp_path)


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("kimi_k2", dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])),
        pytest.param("gpt_oss", dict(quant_method="mxfp4"), marks=pytest.mark.slow),
    ],
    ids=["fp8", "mxfp4"],
)
def test_sglang_takes_plain_weights_of_a_quantised_model(shells, tiny, tmp_path, family, quantization):
    model = shutil.copytree(tiny(family), tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | dict(quantization_config=quantization)
    for unwritten in "topk_method", "scoring_func", "moe_layer_freq":  # transformers leaves them out
        config.pop(unwritten, None)
    (model / "config.json").write_text(json.dumps(config))
    train_and_compare(shells, model, tmp_path)
