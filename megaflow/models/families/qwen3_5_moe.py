"""Qwen3.5's mixtures of experts as they are released, with a vision tower that is not trained."""

from dataclasses import replace

from megaflow.models.families import qwen3_5_moe_text

ARCHITECTURE = replace(qwen3_5_moe_text.ARCHITECTURE, sglang_class="qwen3_5:Qwen3_5MoeForConditionalGeneration")
