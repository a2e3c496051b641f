"""Mistral's mixtures of experts."""

from megaflow.models.architecture import Architecture
from megaflow.models.blocks import DECODER, mixture_of_experts

ARCHITECTURE = Architecture(
    name="Mixtral",
    blocks=(DECODER, mixture_of_experts("block_sparse_moe", "w1", "w3", "w2")),
    sglang_class="mixtral:MixtralForCausalLM",
    has_dp_attention=False,
)
