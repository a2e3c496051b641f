"""Grouped-query attention with RoPE, and what families add to it."""

from dataclasses import replace

from megaflow.models.architecture import Block, Kind
from megaflow.models.blocks.frame import FRAME, in_layer, norm


def _qkv(part: str, *inputs: str) -> tuple[Kind, ...]:
    fused = f"self_attention.linear_qkv.{part}", f"self_attn.qkv_proj.{part}"
    return in_layer(
        Kind(f"self_attn.q_proj.{part}", ("query_size", *inputs), *fused, "query"),
        Kind(f"self_attn.k_proj.{part}", ("key_value_size", *inputs), *fused, "key_value"),
        Kind(f"self_attn.v_proj.{part}", ("key_value_size", *inputs), *fused, "key_value"),
    )


def output_projection(size: str) -> Kind:
    name = "self_attn.o_proj.weight"
    return Kind(name, ("hidden", size), "self_attention.linear_proj.weight", name, "even", axis=1)


_QUERY, _KEY, _VALUE = _qkv("weight", "hidden")
_OUTPUT = in_layer(output_projection("query_size"))

ATTENTION = Block((_QUERY, _KEY, _VALUE, *_OUTPUT), mixer="attention")
# Attention within the usual frame, which is all of a Llama-like model but its MLP.
DECODER = Block((FRAME.kinds[0], *ATTENTION.kinds, *FRAME.kinds[1:]), mixer="attention")
# Each head's output is multiplied by the sigmoid of a gate, whose rows follow that head's query in `q_proj`.
GATED_ATTENTION = Block(
    (
        replace(_QUERY, name=f"{_QUERY.name}#query", groups="heads"),
        replace(_QUERY, name=f"{_QUERY.name}#gate", groups="heads"),
        _KEY,
        _VALUE,
        *_OUTPUT,
    ),
    {"attention_output_gate": True},
    mixer="attention",
)
QKV_BIAS = Block(_qkv("bias"), {"add_qkv_bias": True})
OUTPUT_BIAS = Block(
    in_layer(Kind("self_attn.o_proj.bias", ("hidden",), "self_attention.linear_proj.bias", "self_attn.o_proj.bias")),
    {"add_bias_linear": True},
)
QK_NORM = Block(
    in_layer(
        norm("self_attn.q_norm", "head_size", "self_attention.q_layernorm"),
        norm("self_attn.k_norm", "head_size", "self_attention.k_layernorm"),
    ),
    {"qk_layernorm": True},
)
# Each head has one more logit in its softmax, which belongs to no value.
SINKS = Block(
    in_layer(Kind("self_attn.sinks", ("heads",), "self_attention.core_attention.sinks", "self_attn.sinks", "even")),
    fields=lambda config: {"has_sinks": True},
)
