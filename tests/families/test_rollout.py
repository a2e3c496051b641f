"""Each family samples as in transformers, from weights that came by the direct sync, and trains with GRPO."""

import json
import shutil

import pytest

from tests.families.support import assert_no_gap, rollout, train_and_compare
from tests.support.models import OTHER_FAMILIES
from tests.support.runs import megatron, train

DENSE = ("qwen3_5", "qwen3_5_text", "gemma3", "gemma3_text")
IN_CI = ("qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm4_moe", "gemma3", "gpt_oss")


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
