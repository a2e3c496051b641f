"""Layout never changes the result: log-probs, entropy, gradients and parameters equal transformers' within 1e-5."""

from dataclasses import replace

import pytest

from tests.support.trees import episode_trees
from tests.training.harness import (
    FIRST_LAYER_AGAIN,
    KEEPS_LOGITS,
    THREE_BATCHES,
    Case,
    assert_equals_oracle,
    ragged_batch,
    three_oracle_steps,
    train_engine,
    train_oracle,
)

LAYOUTS = [Case(), Case(tp=2), Case(pp=2), Case(dp=2), Case(tp=2, pp=2, dp=2)]
OFFLOAD = dict(param_offload=True, grad_offload=True, optimizer_offload=True)
# At this capacity no token is dropped.
MEGATRONS_OWN_ROUTING = dict(transformer_kwargs=dict(moe_expert_capacity_factor=2.0, moe_router_dtype="fp64"))
MOE_AGAIN = dict(transformer_kwargs=dict(recompute_modules=["moe"]))
FEATURES = [
    Case("mistral", tp=2),
    Case("qwen2", tp=4),  # more ranks than KV heads
    Case("qwen3", tp=2, megatron=dict(sequence_parallel=False)),
    Case("qwen2", dp=2, pp=2, megatron=dict(use_distributed_optimizer=False)),
    Case("llama", pp=4),  # tied, with stages that hold neither copy
    Case("llama", pp=2, vpp=2),
    Case("qwen3", tp=2, pp=2, vpp=2, dp=2, max_tokens=512),
    Case("qwen3", pp=2, transformer=dict(num_layers_in_first_pipeline_stage=1)),
    Case("qwen2", pp=3, transformer=dict(num_layers_in_last_pipeline_stage=2)),
    Case("qwen3", tp=2, pp=2, transformer=dict(recompute_granularity="full")),
    Case("llama", transformer=dict(recompute_granularity="selective")),
    Case("qwen3", tp=2, pp=2, transformer=FIRST_LAYER_AGAIN, megatron=KEEPS_LOGITS),
    Case("qwen3_moe", pp=2, vpp=2, transformer=FIRST_LAYER_AGAIN, megatron=KEEPS_LOGITS),
    Case("qwen3_moe", dp=2, ep=2, transformer=FIRST_LAYER_AGAIN),
    Case("llama", transformer=dict(recompute_granularity="none")),
    Case("llama", dp=2, megatron=OFFLOAD),
    Case("llama", megatron=dict(optimizer_offload=True)),
    Case("llama", megatron=dict(param_offload=True)),
    Case("qwen2", megatron=OFFLOAD | dict(use_distributed_optimizer=False)),
    Case("qwen3_moe"),
    Case("qwen3_moe", dp=2, ep=2, megatron=OFFLOAD),
    Case("qwen3_moe", tp=2, pp=2, dp=2, ep=2),
    Case("qwen3_moe", dp=2, ep=2, transformer=dict(recompute_granularity="full", recompute_num_layers=2)),
    Case("qwen3_moe", dp=2, ep=2, megatron=MEGATRONS_OWN_ROUTING),
    Case("mixtral", pp=2, vpp=2, dp=2, ep=2, transformer=dict(recompute_granularity="selective"), megatron=MOE_AGAIN),
    Case(
        "llama", pp=2, vpp=2, max_rows=1, megatron=dict(transformer_kwargs=dict(microbatch_group_size_per_vp_stage=4))
    ),
    Case("mixtral", dp=2, ep=2, megatron=dict(transformer_kwargs=dict(mlp_chunks_for_training=2))),
    Case("mixtral", tp=2),
    Case("mixtral", tp=2, dp=2, ep=4),
]


@pytest.mark.parametrize(
    "case",
    [
        replace(layout, family=family, share=share)
        for family in ("llama", "qwen2", "qwen3")
        for layout in LAYOUTS
        for share in (True, False)
    ]
    + FEATURES,
    ids=str,
)
def test_three_steps_equal_transformers(tiny, case):
    folder = tiny(case.family)
    assert_equals_oracle(train_engine(folder, case, THREE_BATCHES), three_oracle_steps(folder))


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(
    "case",
    [Case(max_tokens=512), Case("qwen3", tp=2, pp=2, max_tokens=96), Case(dp=2), Case("qwen3_moe", dp=2, ep=2)],
    ids=str,
)
def test_trees_with_rewritten_histories_equal_each_path_alone(tiny, case, share):
    folder = tiny(case.family)
    batches = [episode_trees(seed) for seed in range(3)]
    assert_equals_oracle(train_engine(folder, replace(case, share=share), batches), train_oracle(folder, batches))


@pytest.mark.parametrize("dp", [1, 2])
@pytest.mark.parametrize("rows", [1, 2, 4])
def test_micro_batch_size_does_not_change_the_gradient(tiny, rows, dp):
    batches = [ragged_batch(0, [(4, (1, 3, 8, 20))])]
    assert_equals_oracle(train_engine(tiny(), Case(dp=dp, max_rows=rows), batches), train_oracle(tiny(), batches))


@pytest.mark.parametrize("case", [Case(dp=2), Case("qwen3_moe", dp=2, ep=2), Case(dp=2, pp=2, vpp=2)], ids=str)
def test_replicas_with_unequal_loads_finish(tiny, case):
    """One replica has a short row and the other six long ones; in the second step the first has none."""
    batches = [ragged_batch(0, [(2, (1,))] + [(20, (25,))] * 6), ragged_batch(1, [(3, (4,))])]
    lengths = batches[0]["responses"].lengths
    batches[0] = batches[0].join(replica=[int(length > 1) for length in lengths])
    folder = tiny(case.family)
    assert_equals_oracle(train_engine(folder, case, batches), train_oracle(folder, batches))


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_type="linear", factor=4.0),
        dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
        dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0),
        dict(rope_type="yarn", factor=8.0),
    ],
    ids=lambda rope: f"{rope['rope_type']}-{rope['factor']}",
)
def test_scaled_rope_beyond_the_original_context(tiny, rope):
    original = {} if rope["rope_type"] == "linear" else dict(original_max_position_embeddings=16)
    folder = tiny(rope_parameters=rope | original | dict(rope_theta=100.0))
    batches = [ragged_batch(0, [(20, (25, 9))])]
    assert_equals_oracle(train_engine(folder, Case(), batches), train_oracle(folder, batches))
