"""The blocks that model families are made of. Each says where its tensors sit in Hugging Face, Megatron and SGLang."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from megaflow.models.architecture import Block, Condition, DeltaNetSizes, Kind, LatentSizes, Routing

# The frame: the embedding, the heads and the norms.


def in_layer(*kinds: Kind) -> tuple[Kind, ...]:
    """Give names that are relative to a layer their beginnings."""
    hf = "model.layers.{layer}."
    megatron = "decoder.layers.{layer}."
    return tuple(
        replace(
            kind,
            name=hf + kind.name,
            megatron=megatron + kind.megatron,
            sglang=hf + kind.sglang,
            stack=kind.stack and hf + kind.stack,
        )
        for kind in kinds
    )


def norm(name: str, size: str, megatron: str) -> Kind:
    return Kind(f"{name}.weight", (size,), f"{megatron}.weight", f"{name}.weight")


_TABLE = "model.embed_tokens.weight"
EMBEDDING = Kind(_TABLE, ("vocab", "hidden"), "embedding.word_embeddings.weight", _TABLE, "vocab")
LM_HEAD = Kind("lm_head.weight", ("vocab", "hidden"), "output_layer.weight", "lm_head.weight", "vocab")
VALUE_HEAD = Kind("score.weight", ("outputs", "hidden"), "value_head.weight", "")

_FINAL_NORM = norm("model.norm", "hidden", "decoder.final_layernorm")
_INPUT_NORM = norm("input_layernorm", "hidden", "input_layernorm")

# The embedding, and RMS norms before the mixer, the MLP and the head.
FRAME = Block(
    (EMBEDDING, *in_layer(_INPUT_NORM, norm("post_attention_layernorm", "hidden", "pre_mlp_layernorm")), _FINAL_NORM)
)
# The same with a scaled embedding, and with norms after the mixer and the MLP too.
SANDWICH_FRAME = Block(
    (
        EMBEDDING,
        *in_layer(
            _INPUT_NORM,
            norm("post_attention_layernorm", "hidden", "self_attention.output_norm"),
            norm("pre_feedforward_layernorm", "hidden", "pre_mlp_layernorm"),
            norm("post_feedforward_layernorm", "hidden", "mlp.output_norm"),
        ),
        _FINAL_NORM,
    ),
    fields=lambda config: {"has_output_norms": True, "embedding_scale": config.hidden_size**0.5},
)
# Norms multiply by one plus their weight.
CENTRED_NORMS = Block((), {"layernorm_zero_centered_gamma": True})


# Grouped-query attention with RoPE, and what families add to it.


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


# DeepSeek's multi-head latent attention. Every rank holds the projections down to the latents whole.

_DOWN = "self_attention.to_latents.weight"
_SGLANG_DOWN = "self_attn.fused_qkv_a_proj_with_mqa.weight"
_KEY_VALUE_DOWN = "self_attn.kv_a_proj_with_mqa.weight"


def _latent_fields(config: Any) -> dict[str, Any]:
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
    fields=_latent_fields,
    mixer="latent",
    size_keys=("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
)
LATENT_ATTENTION = (
    _WITH_QUERY_LATENT.where(lambda config, layer: config.q_lora_rank is not None),
    _WITHOUT_QUERY_LATENT.where(lambda config, layer: config.q_lora_rank is None),
    _KEYS_AND_VALUES,
)


# The gated delta net, a recurrent mixer, and the stack in which it alternates with gated attention.

# The sections of its input projection, in Megatron's order. The first three pass through the convolution.
_DELTA_SECTIONS = {
    "query": "delta.key_size",
    "key": "delta.key_size",
    "value": "delta.value_size",
    "gate": "delta.value_size",
    "beta": "delta.value_heads",
    "decay": "delta.value_heads",
}
_DELTA_SIZE_KEYS = (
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
    for (section, size), projection in zip(_DELTA_SECTIONS.items(), projections, strict=True):
        in_sglang = "in_proj_ba" if section in ("beta", "decay") else "in_proj_qkvz"
        name = f"linear_attn.{projection}.weight#{section}"
        fused = "self_attention.in_proj.weight", f"linear_attn.{in_sglang}.weight"
        kinds.append(Kind(name, (size, "hidden"), *fused, "even", groups=groups))
    convolution = "linear_attn.conv1d.weight"
    for section in "query", "key", "value":
        shape = _DELTA_SECTIONS[section], "delta.taps"
        fused = "self_attention.convolution", convolution
        kinds.append(Kind(f"{convolution}#{section}", shape, *fused, "even", stored_as="convolution"))
    for name in "dt_bias", "A_log":
        hf = f"linear_attn.{name}"
        kinds.append(Kind(hf, ("delta.value_heads",), f"self_attention.{name}", hf, "even"))
    kinds.append(norm("linear_attn.norm", "delta.value_head_size", "self_attention.gated_norm"))
    output = "linear_attn.out_proj.weight"
    kinds.append(Kind(output, ("hidden", "delta.value_size"), "self_attention.out_proj.weight", output, "even", axis=1))
    return Block(in_layer(*kinds), fields=_delta_fields, mixer="delta", size_keys=_DELTA_SIZE_KEYS)


def _delta_fields(config: Any) -> dict[str, Any]:
    sizes = DeltaNetSizes(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_head_size=config.linear_key_head_dim,
        value_head_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    return {"delta": sizes}


# Gated MLPs: dense ones, routed experts, and shared experts.

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_EXPERT = "mlp.experts.local_experts.{expert}"
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "num_experts_per_tok")


def _gated(names: list[str], size: str, megatron: str, sglang_in: str, sglang_out: str) -> tuple[Kind, Kind, Kind]:
    gate, up, down = (f"{name}.weight" for name in names)
    return (
        Kind(gate, (size, "hidden"), f"{megatron}.linear_fc1.weight", sglang_in, "even"),
        Kind(up, (size, "hidden"), f"{megatron}.linear_fc1.weight", sglang_in, "even"),
        Kind(down, ("hidden", size), f"{megatron}.linear_fc2.weight", sglang_out, "even", axis=1),
    )


def _dense(module: str, size: str, megatron: str) -> tuple[Kind, ...]:
    names = [f"{module}.{projection}" for projection in _PROJECTIONS]
    return in_layer(*_gated(names, size, megatron, f"{module}.gate_up_proj.weight", f"{module}.down_proj.weight"))


def count_experts(config: Any) -> int:
    return getattr(config, "num_experts", 0) or getattr(config, "num_local_experts", 0)


def _expert_fields(config: Any, width_key: str) -> dict[str, Any]:
    return {
        "experts": count_experts(config),
        "experts_per_token": config.num_experts_per_tok,
        "expert_ffn": getattr(config, width_key),
    }


def mixture_of_experts(block: str, *projections: str, width_key: str = "intermediate_size") -> Block:
    """Return routed SwiGLU experts, given Hugging Face's names of their module and of gate, up and down.

    `width_key` is the key of config.json that has an expert's inner size.
    """
    router = Kind(f"{block}.gate.weight", ("experts", "hidden"), "mlp.router.weight", f"{block}.gate.weight")
    names = [f"{block}.experts.{{expert}}.{projection}" for projection in projections]
    gate, up, down = _gated(names, "expert_ffn", _EXPERT, f"{block}.experts.w13_weight", f"{block}.experts.w2_weight")
    experts = (
        replace(gate, stack="mlp.experts.gate_up_proj"),
        replace(up, stack="mlp.experts.gate_up_proj"),
        replace(down, stack="mlp.experts.down_proj"),
    )
    fields = partial(_expert_fields, width_key=width_key)
    return Block(in_layer(router, *experts), fields=fields, size_keys=(*_EXPERT_COUNTS, width_key))


DENSE_MLP = Block(
    _dense("mlp", "ffn", "mlp"),
    fields=lambda config: {"ffn": config.intermediate_size},
    size_keys=("intermediate_size",),
)
EXPERTS = mixture_of_experts("mlp", *_PROJECTIONS, width_key="moe_intermediate_size")

_SHARED_GATE = "mlp.shared_expert_gate.weight"
GATED_SHARED_EXPERT = Block(
    (
        *_dense("mlp.shared_expert", "shared_ffn", "mlp.shared_experts"),
        *in_layer(Kind(_SHARED_GATE, ("outputs", "hidden"), "mlp.shared_experts.gate_weight", _SHARED_GATE)),
    ),
    {"moe_shared_expert_gate": True},
    fields=lambda config: {"shared_ffn": config.shared_expert_intermediate_size},
    size_keys=("shared_expert_intermediate_size",),
)


def _sigmoid_fields(config: Any) -> dict[str, Any]:
    return {
        "routing": Routing(True, config.n_group or 1, config.topk_group or 1, config.routed_scaling_factor),
        "shared_ffn": config.n_shared_experts * config.moe_intermediate_size,
    }


def sigmoid_experts(is_sparse: Condition) -> tuple[Block, ...]:
    """Return DeepSeek's MLPs: routed and shared experts in the sparse layers, and a dense MLP in the others."""
    name = "mlp.gate.e_score_correction_bias"
    bias = Kind(name, ("experts",), "mlp.router.expert_bias", name, is_buffer=True)
    shared = _dense("mlp.shared_experts", "shared_ffn", "mlp.shared_experts")
    size_keys = "n_routed_experts", "n_shared_experts", "n_group", "topk_group"
    return (
        DENSE_MLP.where(lambda config, layer: not is_sparse(config, layer)),
        EXPERTS.where(is_sparse),
        Block((*in_layer(bias), *shared), fields=_sigmoid_fields, size_keys=size_keys).where(is_sparse),
    )


SIGMOID_SETTINGS = {"norm_topk_prob": True, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def _always_stacked(name: str, shape: tuple[str, ...], megatron: str, sglang: str, **others: Any) -> Kind:
    single = f"mlp.experts.{{expert}}.{name}"
    return Kind(single, shape, f"{_EXPERT}.{megatron}", f"mlp.experts.{sglang}", stack=f"mlp.experts.{name}", **others)


_MATRIX: dict[str, Any] = {"split": "even", "stored_as": "transposed"}
# gpt-oss's experts have biases and a clamped activation. Their rows of gate and up alternate, in both engines too.
CLAMPED_EXPERTS = Block(
    in_layer(
        Kind("mlp.router.weight", ("experts", "hidden"), "mlp.router.weight", "mlp.router.weight"),
        Kind("mlp.router.bias", ("experts",), "mlp.router.bias", "mlp.router.bias"),
        _always_stacked("gate_up_proj", ("expert_gate_and_up", "hidden"), "linear_fc1.weight", "w13_weight", **_MATRIX),
        _always_stacked(
            "gate_up_proj_bias", ("expert_gate_and_up",), "linear_fc1.bias", "w13_weight_bias", split="even"
        ),
        _always_stacked("down_proj", ("hidden", "expert_ffn"), "linear_fc2.weight", "w2_weight", axis=1, **_MATRIX),
        _always_stacked("down_proj_bias", ("hidden",), "linear_fc2.bias", "w2_weight_bias", is_added_once=True),
    ),
    fields=lambda config: _expert_fields(config, "intermediate_size") | {"activation": "clamped"},
    size_keys=(*_EXPERT_COUNTS, "intermediate_size"),
)
