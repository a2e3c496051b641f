"""Qwen3.5's dense models without their vision tower. Gated delta nets take turns with gated attention."""

from megaflow.models.architecture import Architecture
from megaflow.models.blocks import DENSE_MLP, hybrid_stack

STACK = hybrid_stack(("in_proj_qkv", "in_proj_qkv", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"))

ARCHITECTURE = Architecture(
    name="Qwen3_5",
    classifier_name="Qwen3_5Text",
    blocks=(*STACK, DENSE_MLP),
    sglang_class="qwen3_5_text:Qwen3_5ForCausalLM",
    required={"attn_output_gate": True},
    free=("partial_rotary_factor",),
    untrained=("mtp.", "model.visual."),
    is_llama_like=False,
)
