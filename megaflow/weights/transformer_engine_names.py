"""Transformer Engine fuses each norm into the layer after it, and all experts into one module, under other names.

The weight map has the names without it. Megatron's checkpoints have the fused norms' names either way.
"""

import re

_FUSED_NORMS = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}


def with_fused_norms(name: str) -> str:
    for plain, fused in _FUSED_NORMS.items():
        name = name.replace(plain, fused)
    return name


def plain_name(name: str) -> str:
    """Return the name that a parameter has without Transformer Engine."""
    for plain, fused in _FUSED_NORMS.items():
        name = name.replace(fused, plain)
    return re.sub(r"experts\.(linear_fc\d)\.weight(\d+)", r"experts.local_experts.\2.\1.weight", name)
