"""Qwen3's dense models, which norm each head's query and key."""

from megaflow.models.architecture import Architecture
from megaflow.models.blocks import DECODER, DENSE_MLP, QK_NORM

ARCHITECTURE = Architecture(
    name="Qwen3",
    blocks=(DECODER, QK_NORM, DENSE_MLP),
    sglang_class="qwen3:Qwen3ForCausalLM",
)
