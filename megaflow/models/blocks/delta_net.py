"""The gated delta net, a recurrent mixer, and the stack in which it takes turns with gated attention."""

from dataclasses import replace
from typing import Any

from megaflow.models.architecture import Block, Kind
from megaflow.models.blocks.attention import GATED_ATTENTION, QK_NORM
from megaflow.models.blocks.frame import CENTRED_NORMS, FRAME, in_layer, norm
from megaflow.models.parts import DeltaNetSizes

# The sections of its input projection, in Megatron's order. The first three pass through the convolution.
_SIZES = {
    "query": "delta.key_size",
    "key": "delta.key_size",
    "value": "delta.value_size",
    "gate": "delta.value_size",
    "beta": "delta.value_heads",
    "decay": "delta.value_heads",
}
_SIZE_KEYS = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)


def hybrid_stack(projections: tuple[str, ...], groups: str | None = None) -> tuple[Block, ...]:
    """Return all of a model but its MLPs, given the stored tensor that holds each section of the input projection."""
    return (
        FRAME,
        CENTRED_NORMS,
        _delta_net(projections, groups).where(_is_recurrent),
        _flat_in_sglang(GATED_ATTENTION).where(_attends),
        _flat_in_sglang(QK_NORM).where(_attends),
    )


def _flat_in_sglang(block: Block) -> Block:
    """SGLang's hybrid models keep the parameters of attention in the layer itself."""
    kinds = tuple(replace(kind, sglang=kind.sglang.replace(".self_attn.", ".")) for kind in block.kinds)
    return replace(block, kinds=kinds)


def _is_recurrent(config: Any, layer: int) -> bool:
    return config.layer_types[layer] == "linear_attention"


def _attends(config: Any, layer: int) -> bool:
    return not _is_recurrent(config, layer)


def _delta_net(projections: tuple[str, ...], groups: str | None) -> Block:
    kinds = []
    for (section, size), projection in zip(_SIZES.items(), projections, strict=True):
        in_sglang = "in_proj_ba" if section in ("beta", "decay") else "in_proj_qkvz"
        name = f"linear_attn.{projection}.weight#{section}"
        fused = "self_attention.in_proj.weight", f"linear_attn.{in_sglang}.weight"
        kinds.append(Kind(name, (size, "hidden"), *fused, "even", groups=groups))
    convolution = "linear_attn.conv1d.weight"
    for section in "query", "key", "value":
        shape = _SIZES[section], "delta.taps"
        fused = "self_attention.convolution", convolution
        kinds.append(Kind(f"{convolution}#{section}", shape, *fused, "even", stored_as="convolution"))
    for name in "dt_bias", "A_log":
        hf = f"linear_attn.{name}"
        kinds.append(Kind(hf, ("delta.value_heads",), f"self_attention.{name}", hf, "even"))
    kinds.append(norm("linear_attn.norm", "delta.value_head_size", "self_attention.gated_norm"))
    output = "linear_attn.out_proj.weight"
    kinds.append(Kind(output, ("hidden", "delta.value_size"), "self_attention.out_proj.weight", output, "even", axis=1))
    return Block(in_layer(*kinds), fields=_fields, mixer="delta", size_keys=_SIZE_KEYS)


def _fields(config: Any) -> dict[str, Any]:
    sizes = DeltaNetSizes(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_head_size=config.linear_key_head_dim,
        value_head_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    return {"delta": sizes}
