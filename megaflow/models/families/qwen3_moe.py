"""Qwen3's mixtures of experts."""

from megaflow.models.architecture import Architecture
from megaflow.models.blocks import DECODER, EXPERTS, QK_NORM

ARCHITECTURE = Architecture(
    name="Qwen3Moe",
    blocks=(DECODER, QK_NORM, EXPERTS),
    sglang_class="qwen3_moe:Qwen3MoeForCausalLM",
    required={"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True},
    exported_sizes={"num_experts": "experts"},
)
