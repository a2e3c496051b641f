"""Check further options of Megatron's `TransformerConfig` against its source, since importing it takes many seconds."""

import ast
import difflib
import importlib.metadata
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

_CLASSES = {"model_parallel_config.py": "ModelParallelConfig", "transformer/transformer_config.py": "TransformerConfig"}
# These follow from the model or from megaflow's own keys, or would change what is computed.
_RESERVED_WORDS = (
    "num_layers hidden_size attention_heads query_groups kv_channels layernorm_ normalization gated_ activation_func "
    "add_ qk_ _dropout dtype bf16 fp16 _parallel_size sequence_parallel variable_seq per_token_loss _func "
    "initialization num_moe_experts moe_router_topk moe_router_score moe_router_pre_ moe_shared_expert_intermediate "
    "moe_layer_freq softmax_scale window_size multi_latent rotary_ residual_connection_post glu_linear_offset no_rope"
).split()
_ALLOWED = ("moe_router_dtype", "bias_dropout_fusion")
_SCALARS: dict[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "float": (int, float), "str": (str,)}


def option_faults(section: str, options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        key = f"{section}.override_transformer_config.{name}"
        if name not in _fields():
            nearest = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, _fields(), n=1))
            yield f"{key} is not an option of Megatron's TransformerConfig{nearest}"
        elif name not in _ALLOWED and any(word in name for word in _RESERVED_WORDS):
            yield f"{key} cannot be set: it follows from the model, or from megaflow's own keys"
        elif value is not None and not _fits(value, _fields()[name]):
            yield f"{key}={value} should be of the type {_fields()[name]}"


def _fits(value: Any, annotation: str) -> bool:
    annotation = annotation.removeprefix("Optional[").removesuffix(" | None").rstrip("]")
    if annotation.startswith("Literal["):
        return repr(value) in annotation
    return type(value) in _SCALARS.get(annotation, (type(value),))


@cache
def _fields() -> dict[str, str]:
    """Each with its annotation."""
    fields: dict[str, str] = {}
    for file, name in _CLASSES.items():
        source = importlib.metadata.distribution("megatron-core").locate_file(f"megatron/core/{file}").read_text()
        body = next(
            node.body for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == name
        )
        fields |= {ast.unparse(n.target): ast.unparse(n.annotation) for n in body if isinstance(n, ast.AnnAssign)}
    return fields
