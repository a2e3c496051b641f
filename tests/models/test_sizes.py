"""A size in config.json is checked if the model's family reads it, and only then."""

import json
from pathlib import Path

import pytest

from megaflow.errors import UserError
from megaflow.models.configs import parse_config
from megaflow.models.spec import ModelSpec

SHAPES = Path(__file__).parents[1] / "planning/shapes"


def spec_of(name, **changes):
    stored = json.loads((SHAPES / name / "config.json").read_text())
    stored.get("text_config", stored).update(changes)
    return ModelSpec.of(parse_config(stored))


@pytest.mark.parametrize(
    ("name", "unread"),
    [
        ("Qwen3-30B-A3B", dict(shared_expert_intermediate_size=0)),  # as Qwen3-Coder-480B has it
        ("Qwen3-30B-A3B", dict(intermediate_size=0, n_shared_experts=0, n_group=0, q_lora_rank=0)),
        ("Qwen3-8B", dict(num_experts=0, num_experts_per_tok=2, moe_intermediate_size=0)),
        ("Qwen3-8B", dict(linear_num_key_heads=0, linear_num_value_heads=3)),
        ("gpt-oss-20b", dict(moe_intermediate_size=7)),
    ],
)
def test_a_size_that_the_family_does_not_read_changes_nothing(name, unread):
    assert spec_of(name, **unread) == spec_of(name)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("Qwen3-8B", "intermediate_size"),
        ("Qwen3-8B", "num_key_value_heads"),
        ("Qwen3-30B-A3B", "moe_intermediate_size"),
        ("Qwen3.5-35B-A3B", "shared_expert_intermediate_size"),
        ("Qwen3.5-27B", "linear_num_key_heads"),
        ("DeepSeek-V3", "n_routed_experts"),
        ("DeepSeek-V3", "n_shared_experts"),
        ("DeepSeek-V3", "q_lora_rank"),
        ("gpt-oss-20b", "intermediate_size"),
    ],
)
def test_a_size_that_the_family_reads_is_refused_by_name(name, key):
    with pytest.raises(UserError, match=f"{key}=0, which should be a whole number"):
        spec_of(name, **{key: 0})
