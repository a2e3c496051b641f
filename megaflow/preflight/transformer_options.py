"""Check further options of Megatron's `TransformerConfig` against its source, since importing it takes many seconds."""

import ast
import difflib
import importlib.metadata
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

_CLASSES = {"model_parallel_config.py": "ModelParallelConfig", "transformer/transformer_config.py": "TransformerConfig"}
# These follow from the model or from megaflow's own keys, or would change what is computed.
_RESERVED_WORDS = (
    "num_layers hidden_size attention_heads query_groups kv_channels layernorm_ normalization gated_ activation_func "
    "add_ qk_ _dropout dtype bf16 fp16 _parallel_size sequence_parallel variable_seq per_token_loss _func "
    "initialization num_moe_experts moe_router_topk moe_router_score moe_router_pre_ moe_shared_expert_intermediate "
    "moe_layer_freq softmax_scale window_size multi_latent rotary_ residual_connection_post glu_linear_offset no_rope"
).split()
# These change only speed, memory or rounding. Any other option may only be given its default, so that one that a later
# Megatron adds is refused until it has been looked at.
_FREE = (
    "bias_activation_fusion bias_dropout_fusion gradient_accumulation_fusion moe_permute_fusion* moe_router_fusion "
    "persist_layer_norm memory_efficient_layer_norm deterministic_mode use_te_rng_tracker config_logger_dir "
    "tp_comm_* *p2p* pipeline_model_parallel_comm_backend symmetric_ar_type high_priority_a2a_comm_stream "
    "microbatch_group_size_per_vp_stage deallocate_pipeline_outputs barrier_with_L1_time "
    "recompute_granularity recompute_method recompute_modules moe_layer_recompute distribute_saved_activations "
    "num_microbatches_with_partial_activation_checkpoints mlp_chunks_for_training clone_scatter_output_in_embedding "
    "cpu_offloading cpu_offloading_[adrw]* fine_grained_*offloading* offload_modules min_offloaded_tensor_size "
    "activation_offload_fraction disable_parameter_transpose_cache moe_router_dtype moe_grouped_gemm "
    "moe_token_dispatcher_type moe_enable_deepep moe_flex_dispatcher_* moe_deepep_* moe_hybridep_*"
).split()
# Each with the value that turns it off.
_ROUTER_LOSSES = {"moe_aux_loss_coeff": 0, "moe_z_loss_coeff": None, "moe_router_load_balancing_type": "none"}
_SCALARS: dict[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "float": (int, float), "str": (str,)}


class _Field(NamedTuple):
    annotation: str
    default: Any


def option_faults(section: str, options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        key = f"{section}.override_transformer_config.{name}"
        is_free = any(fnmatchcase(name, pattern) for pattern in _FREE)
        if name not in _fields():
            nearest = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, _fields(), n=1))
            yield f"{key} is not an option of Megatron's TransformerConfig{nearest}"
        elif not is_free and any(word in name for word in _RESERVED_WORDS):
            yield f"{key} cannot be set: it follows from the model, or from megaflow's own keys"
        elif value is not None and not _fits(value, _fields()[name].annotation):
            yield f"{key}={value} should be of the type {_fields()[name].annotation}"
        elif name in _ROUTER_LOSSES:
            if value != _ROUTER_LOSSES[name]:
                yield (
                    f"{key}={value} is refused: Megatron takes auxiliary and z losses over each micro-batch, "
                    "and not over the whole mini-batch, so they would make the result depend on the layout"
                )
        elif not is_free and value != _fields()[name].default:
            yield (
                f"{key}={value} is refused: it would make the trainer's model differ from the one that samples, "
                "make results depend on the layout, or be ignored"
            )


def _fits(value: Any, annotation: str) -> bool:
    annotation = annotation.removeprefix("Optional[").removesuffix(" | None").rstrip("]")
    if annotation.startswith("Literal["):
        return repr(value) in annotation
    return type(value) in _SCALARS.get(annotation, (type(value),))


@cache
def _fields() -> dict[str, _Field]:
    fields: dict[str, _Field] = {}
    for file, name in _CLASSES.items():
        source = importlib.metadata.distribution("megatron-core").locate_file(f"megatron/core/{file}").read_text()
        body = next(
            node.body for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == name
        )
        for node in body:
            if isinstance(node, ast.AnnAssign):
                fields[ast.unparse(node.target)] = _Field(ast.unparse(node.annotation), _default(node.value))
    return fields


def _default(value: ast.expr | None) -> Any:
    """Return a default that is a constant, whether it stands alone or in `field(default=...)`."""
    if isinstance(value, ast.Call):
        value = next((keyword.value for keyword in value.keywords if keyword.arg == "default"), None)
    return value.value if isinstance(value, ast.Constant) else None
