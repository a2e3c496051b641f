"""OpenAI's gpt-oss: attention with sinks and alternating windows, and experts with biases."""

from megaflow.models.architecture import Architecture
from megaflow.models.blocks import DECODER, QKV_BIAS
from megaflow.models.blocks.attention import OUTPUT_BIAS, SINKS
from megaflow.models.blocks.mlp import CLAMPED_EXPERTS

ARCHITECTURE = Architecture(
    name="GptOss",
    blocks=(DECODER, QKV_BIAS, OUTPUT_BIAS, SINKS, CLAMPED_EXPERTS),
    sglang_class="gpt_oss:GptOssForCausalLM",
    required={"attention_bias": True, "swiglu_limit": 7.0},
    stacks_experts="always",
    is_llama_like=False,
)
