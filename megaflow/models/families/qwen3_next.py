"""Qwen3-Next, which computes as Qwen3.5 does, but stores its delta nets' projections grouped by key head."""

from megaflow.models.architecture import Architecture
from megaflow.models.blocks import EXPERTS, GATED_SHARED_EXPERT, hybrid_stack

_STACK = hybrid_stack(("in_proj_qkvz",) * 4 + ("in_proj_ba",) * 2, groups="delta.key_heads")

ARCHITECTURE = Architecture(
    name="Qwen3Next",
    blocks=(*_STACK, EXPERTS, GATED_SHARED_EXPERT),
    sglang_class="qwen3_next:Qwen3NextForCausalLM",
    required={"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True},
    free=("partial_rotary_factor",),
    untrained=("mtp.",),
    is_llama_like=False,
)
