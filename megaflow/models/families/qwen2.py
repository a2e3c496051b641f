"""Qwen2 and Qwen2.5, which have biases on the query, key and value."""

from megaflow.models.architecture import Architecture
from megaflow.models.blocks import DECODER, DENSE_MLP, QKV_BIAS

ARCHITECTURE = Architecture(
    name="Qwen2",
    blocks=(DECODER, QKV_BIAS, DENSE_MLP),
    sglang_class="qwen2:Qwen2ForCausalLM",
)
