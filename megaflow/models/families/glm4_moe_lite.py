"""GLM-4.7-Flash, which has DeepSeek-V3's layers."""

from dataclasses import replace

from megaflow.models.blocks import FRAME, LATENT_ATTENTION, sigmoid_experts
from megaflow.models.families import deepseek_v3

ARCHITECTURE = replace(
    deepseek_v3.ARCHITECTURE,
    name="Glm4MoeLite",
    blocks=(
        FRAME,
        *LATENT_ATTENTION,
        *sigmoid_experts(lambda config, layer: config.mlp_layer_types[layer] == "sparse"),
    ),
    sglang_class="glm4_moe_lite:Glm4MoeLiteForCausalLM",
)
