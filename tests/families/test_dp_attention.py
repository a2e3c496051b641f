"""Replicas whose attention is data-parallel, with experts across all their ranks."""

import pytest

from tests.families.test_rollout import LONG_PROMPT, rollout, train_and_compare


def case(family, devices, is_slow=True, **sizes):
    name = f"{family}, " + " ".join(f"{key}{size}" for key, size in sizes.items()) + f" on {devices}"
    return pytest.param(family, devices, sizes, id=name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(
    ("family", "devices", "sizes"),
    [
        case("deepseek_v3", 2, is_slow=False, dp=2, ep=2),
        case("deepseek_v3", 4, tp=2, dp=2, ep=4),
        case("qwen3_5_moe", 4, tp=2, dp=2, ep=2),
        case("qwen3_moe", 4, dp=2, ep=2),
        case("qwen3_5_moe_text", 2, dp=2, ep=2),
        case("qwen3_next", 2, dp=2, ep=2),
        case("kimi_k2", 4, dp=4, ep=4),
        case("glm4_moe_lite", 2, dp=2),
        case("glm4_moe", 2, dp=2, ep=2),
        case("gpt_oss", 4, tp=2, dp=2, ep=2),
    ],
)
def test_after_grpo_dp_attention_equals_transformers(shells, tiny, tmp_path, family, devices, sizes):
    pools = f"placement.pools={{actor:1,rollout:{devices}}}"
    groups, *_ = train_and_compare(shells, tiny(family), tmp_path, rollout(**sizes), pools)
    if not family.startswith(("qwen3_5", "qwen3_next")):
        assert groups["cached_tokens"].tolist()[:3] == [len(LONG_PROMPT) - 1] * 3, "a group went where its prompt was"
