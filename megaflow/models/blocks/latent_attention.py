"""DeepSeek's multi-head latent attention. Every rank holds the projections down to the latents whole."""

import math
from typing import Any

from megaflow.models.architecture import Block, Kind
from megaflow.models.blocks.attention import output_projection
from megaflow.models.blocks.frame import in_layer, norm
from megaflow.models.parts import LatentSizes

_DOWN = "self_attention.to_latents.weight"
_SGLANG_DOWN = "self_attn.fused_qkv_a_proj_with_mqa.weight"
_KEY_VALUE_DOWN = "self_attn.kv_a_proj_with_mqa.weight"


def _fields(config: Any) -> dict[str, Any]:
    sizes = LatentSizes(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        key_value_rank=config.kv_lora_rank,
        plain_size=config.qk_nope_head_dim,
        rotated_size=config.qk_rope_head_dim,
        value_head_size=config.v_head_dim,
    )
    head_size = sizes.plain_size + sizes.rotated_size
    return {
        "latent": sizes,
        "head_size": head_size,
        "kv_heads": sizes.heads,
        "softmax_scale": head_size**-0.5 * _yarn_gain(config.rope_parameters) ** 2,
    }


def _yarn_gain(rope: dict[str, Any]) -> float:
    """Return what YaRN multiplies whole queries and keys by, their plain channels too."""
    if rope["rope_type"] == "default" or rope["factor"] <= 1:
        return 1.0
    return 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])


def _divided(name: str, shape: tuple[str, str], megatron: str) -> Kind:
    hf = f"self_attn.{name}.weight"
    return Kind(hf, shape, f"self_attention.{megatron}.weight", hf, "even")


_WITH_QUERY_LATENT = Block(
    in_layer(
        Kind("self_attn.q_a_proj.weight", ("latent.query_rank", "hidden"), _DOWN, _SGLANG_DOWN),
        Kind(_KEY_VALUE_DOWN, ("latent.cached_size", "hidden"), _DOWN, _SGLANG_DOWN),
        norm("self_attn.q_a_layernorm", "latent.query_rank", "self_attention.query_norm"),
        _divided("q_b_proj", ("query_size", "latent.query_rank"), "to_queries"),
    )
)
_WITHOUT_QUERY_LATENT = Block(
    in_layer(
        Kind(_KEY_VALUE_DOWN, ("latent.cached_size", "hidden"), _DOWN, _KEY_VALUE_DOWN),
        _divided("q_proj", ("query_size", "hidden"), "to_queries"),
    )
)
_KEYS_AND_VALUES = Block(
    in_layer(
        norm("self_attn.kv_a_layernorm", "latent.key_value_rank", "self_attention.key_value_norm"),
        _divided("kv_b_proj", ("latent.expanded_size", "latent.key_value_rank"), "to_keys_and_values"),
        output_projection("latent.value_size"),
    ),
    fields=_fields,
    mixer="latent",
    size_keys=("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
)
LATENT_ATTENTION = (
    _WITH_QUERY_LATENT.where(lambda config, layer: config.q_lora_rank is not None),
    _WITHOUT_QUERY_LATENT.where(lambda config, layer: config.q_lora_rank is None),
    _KEYS_AND_VALUES,
)
