"""FLOPs and peak memory of a step's training at real shapes, with what the plan chooses."""

import json

import pytest

from tests.emulated.launcher import on_null_gpu
from tests.planning.support import SHAPES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
GEMMA = dict(model_type="gemma3_text", hidden_size=2560, intermediate_size=10240, head_dim=256, vocab_size=262208)
GEMMA |= dict(num_attention_heads=8, num_key_value_heads=4, sliding_window=1024, max_position_embeddings=131072)
# Each model keeps its widths, and gets as many layers and experts as leave one card some room.
CUTS = {
    "Qwen3-8B": dict(num_hidden_layers=6),
    "Qwen3-30B-A3B": dict(num_hidden_layers=12, num_experts=16),
    "DeepSeek-V3": dict(
        num_hidden_layers=2, first_k_dense_replace=0, n_routed_experts=8, n_group=1, topk_group=1, vocab_size=32768
    ),
    "Qwen3.5-35B-A3B": dict(num_hidden_layers=8, num_experts=16),
    "gpt-oss-20b": dict(num_hidden_layers=6, num_local_experts=8),
    "Gemma-3-4B": dict(num_hidden_layers=12),
}


def counts(*words):
    printed = on_null_gpu("python", "benchmarks/training_counts.py", *words, timeout=1700, NULL_GPU_MODE="count")
    print(printed)
    return json.loads(printed.splitlines()[-1])


def test_a_model_of_1_7b_runs_hardly_a_flop_that_it_does_not_need():
    data = "data={train_batch_size:64,max_prompt_length:200,max_response_length:1024}"
    figures = counts("grpo_0.5b", f"model.path={SHAPES / 'Qwen3-1.7B'}", data)
    assert 1 <= figures["flops_over_needed"] <= 1.03 and figures["peak_reserved_gib"] < 72


def test_lora_on_8b_takes_far_fewer_flops_than_with_every_pass():
    every_pass = "actor.megatron={recompute_logits:true,override_transformer_config:{recompute_granularity:full}}"
    with_old_log_probs = "algorithm.use_kl_in_reward=true"
    before = counts("grpo_8b_lora", every_pass, with_old_log_probs, "actor.ppo_max_token_len_per_gpu=16384")
    chosen = counts("grpo_8b_lora")
    assert chosen["flops"] <= 0.7 * before["flops"] and chosen["peak_reserved_gib"] < 72


@pytest.mark.parametrize("name", CUTS)
def test_a_card_that_the_plan_fills_keeps_its_margin(tmp_path, name):
    config = GEMMA if name.startswith("Gemma") else json.loads((SHAPES / name / "config.json").read_text())
    config.pop("quantization_config", None)
    config.get("text_config", config).update(CUTS[name])
    (tmp_path / "config.json").write_text(json.dumps(config))
    work = ["data={train_batch_size:8,max_response_length:4096}", "actor.ppo_mini_batch_size=8"]
    figures = counts("grpo_0.5b", f"model.path={tmp_path}", *work)
    assert 0.7 * figures["planned_gib"] < figures["peak_reserved_gib"] < 1.05 * figures["planned_gib"] < 72
