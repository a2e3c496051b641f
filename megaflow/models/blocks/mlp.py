"""Gated MLPs: dense ones, routed experts, and the experts that every token passes through."""

from dataclasses import replace
from functools import partial
from typing import Any

from megaflow.models.architecture import Block, Condition, Kind
from megaflow.models.blocks.frame import in_layer
from megaflow.models.parts import Routing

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
