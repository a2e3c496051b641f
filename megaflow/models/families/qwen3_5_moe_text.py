"""Qwen3.5's mixtures of experts without their vision tower."""

from dataclasses import replace

from megaflow.models.blocks import EXPERTS, GATED_SHARED_EXPERT
from megaflow.models.families import qwen3_5_text

ARCHITECTURE = replace(
    qwen3_5_text.ARCHITECTURE,
    name="Qwen3_5Moe",
    classifier_name=None,
    blocks=(*qwen3_5_text.STACK, EXPERTS, GATED_SHARED_EXPERT),
    sglang_class="qwen3_5_text:Qwen3_5MoeForCausalLM",
    stacks_experts="maybe",
)
