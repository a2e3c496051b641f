"""DeepSeek-V3 and R1, and the models that share their config, such as Moonlight."""

from megaflow.models.architecture import Architecture
from megaflow.models.blocks import FRAME, LATENT_ATTENTION, SIGMOID_SETTINGS, sigmoid_experts

ARCHITECTURE = Architecture(
    name="DeepseekV3",
    blocks=(FRAME, *LATENT_ATTENTION, *sigmoid_experts(lambda config, layer: layer >= config.first_k_dense_replace)),
    sglang_class="deepseek_v2:DeepseekV3ForCausalLM",
    required=SIGMOID_SETTINGS | {"rope_interleave": True},
    has_windows=False,
    untrained=("model.layers.{layers}.",),  # the layer for multi-token prediction
    is_llama_like=False,
)
