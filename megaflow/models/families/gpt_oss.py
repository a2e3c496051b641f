"""OpenAI's gpt-oss: attention with sinks and alternating windows, and experts with biases."""

from megaflow.models.architecture import Architecture
from megaflow.models.blocks import CLAMPED_EXPERTS, DECODER, OUTPUT_BIAS, QKV_BIAS, SINKS

ARCHITECTURE = Architecture(
    name="GptOss",
    blocks=(DECODER, QKV_BIAS, OUTPUT_BIAS, SINKS, CLAMPED_EXPERTS),
    sglang_class="gpt_oss:GptOssForCausalLM",
    required={"attention_bias": True, "swiglu_limit": 7.0},
    stacks_experts="always",
    is_llama_like=False,
)
