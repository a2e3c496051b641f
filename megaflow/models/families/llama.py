"""Llama 2 and 3, and the models that share their config, such as SmolLM2."""

from megaflow.models.architecture import Architecture
from megaflow.models.blocks import DECODER, DENSE_MLP

ARCHITECTURE = Architecture(
    name="Llama",
    blocks=(DECODER, DENSE_MLP),
    sglang_class="llama:LlamaForCausalLM",
    has_windows=False,
)
