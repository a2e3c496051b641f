"""Qwen3.5's dense models as they are released, with a vision tower that is not trained."""

from dataclasses import replace

from megaflow.models.families import qwen3_5_text

ARCHITECTURE = replace(
    qwen3_5_text.ARCHITECTURE, classifier_name=None, sglang_class="qwen3_5:Qwen3_5ForConditionalGeneration"
)
