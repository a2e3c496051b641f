"""Mistral's dense models."""

from megaflow.models.architecture import Architecture
from megaflow.models.blocks import DECODER, DENSE_MLP

ARCHITECTURE = Architecture(
    name="Mistral",
    blocks=(DECODER, DENSE_MLP),
    sglang_class="mistral:MistralForCausalLM",
)
