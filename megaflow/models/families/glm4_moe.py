"""GLM-4.5 and its successors: grouped-query attention, with DeepSeek-V3's experts."""

from megaflow.models.architecture import Architecture
from megaflow.models.blocks import DECODER, QK_NORM, QKV_BIAS, SIGMOID_SETTINGS, sigmoid_experts

ARCHITECTURE = Architecture(
    name="Glm4Moe",
    blocks=(
        DECODER,
        QKV_BIAS.where(lambda config, layer: config.attention_bias),
        QK_NORM.where(lambda config, layer: config.use_qk_norm),
        *sigmoid_experts(lambda config, layer: layer >= config.first_k_dense_replace),
    ),
    sglang_class="glm4_moe:Glm4MoeForCausalLM",
    required=SIGMOID_SETTINGS,
    free=("attention_bias", "partial_rotary_factor"),
    has_windows=False,
    untrained=("model.layers.{layers}.",),  # the layer for multi-token prediction
    is_llama_like=False,
)
