"""The blocks that the families are made of."""

from dataclasses import replace

from megaflow.models.architecture import Block, Kind


def _layer(*kinds: Kind) -> tuple[Kind, ...]:
    hf = "model.layers.{layer}."
    megatron = "decoder.layers.{layer}."
    return tuple(replace(k, name=hf + k.name, megatron=megatron + k.megatron, sglang=hf + k.sglang) for k in kinds)


def _norm(name: str, size: str, megatron: str) -> Kind:
    return Kind(f"{name}.weight", (size,), f"{megatron}.weight", f"{name}.weight")


def _qkv(part: str, *inputs: str) -> tuple[Kind, ...]:
    fused = f"self_attention.linear_qkv.{part}", f"self_attn.qkv_proj.{part}"
    return _layer(
        Kind(f"self_attn.q_proj.{part}", ("query_size", *inputs), *fused, "query"),
        Kind(f"self_attn.k_proj.{part}", ("key_value_size", *inputs), *fused, "key_value"),
        Kind(f"self_attn.v_proj.{part}", ("key_value_size", *inputs), *fused, "key_value"),
    )


def _mlp(names: tuple[str, ...], megatron: str, sglang_in: str, sglang_out: str) -> tuple[Kind, ...]:
    gate, up, down = (f"{name}.weight" for name in names)
    return _layer(
        Kind(gate, ("ffn", "hidden"), f"{megatron}.linear_fc1.weight", sglang_in, "even"),
        Kind(up, ("ffn", "hidden"), f"{megatron}.linear_fc1.weight", sglang_in, "even"),
        Kind(down, ("hidden", "ffn"), f"{megatron}.linear_fc2.weight", sglang_out, "even", axis=1),
    )


def mixture_of_experts(block: str, *projections: str) -> Block:
    """Return routed SwiGLU experts, given Hugging Face's names of their module and of gate, up and down."""
    router = Kind(f"{block}.gate.weight", ("experts", "hidden"), "mlp.router.weight", f"{block}.gate.weight")
    names = tuple(f"{block}.experts.{{expert}}.{projection}" for projection in projections)
    fused = f"{block}.experts.w13_weight", f"{block}.experts.w2_weight"
    return Block(_layer(router) + _mlp(names, "mlp.experts.local_experts.{expert}", *fused))


_TABLE = "model.embed_tokens.weight"
EMBEDDING = Kind(_TABLE, ("vocab", "hidden"), "embedding.word_embeddings.weight", _TABLE, "vocab")
LM_HEAD = Kind("lm_head.weight", ("vocab", "hidden"), "output_layer.weight", "lm_head.weight", "vocab")
VALUE_HEAD = Kind("score.weight", ("outputs", "hidden"), "value_head.weight", "")

_OUT = "self_attn.o_proj.weight"
# The embedding, grouped-query attention with RoPE, and RMS norms before attention, the MLP and the head.
DECODER = Block(
    (
        EMBEDDING,
        *_qkv("weight", "hidden"),
        *_layer(
            Kind(_OUT, ("hidden", "query_size"), "self_attention.linear_proj.weight", _OUT, "even", axis=1),
            _norm("input_layernorm", "hidden", "input_layernorm"),
            _norm("post_attention_layernorm", "hidden", "pre_mlp_layernorm"),
        ),
        _norm("model.norm", "hidden", "decoder.final_layernorm"),
    )
)
DENSE_MLP = Block(
    _mlp(("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"), "mlp", "mlp.gate_up_proj.weight", "mlp.down_proj.weight")
)
QKV_BIAS = Block(_qkv("bias"), {"add_qkv_bias": True})
QK_NORM = Block(
    _layer(
        _norm("self_attn.q_norm", "head_size", "self_attention.q_layernorm"),
        _norm("self_attn.k_norm", "head_size", "self_attention.k_layernorm"),
    ),
    {"qk_layernorm": True},
)
