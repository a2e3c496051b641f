"""Read a model's config.json with transformers, and find what in it the engines would compute differently."""

import copy
from collections.abc import Iterator
from typing import Any

from megaflow.errors import UserError, refuse
from megaflow.models.architecture import Architecture
from megaflow.models.blocks.mlp import count_experts
from megaflow.models.families import FAMILIES
from megaflow.models.parts import Rope

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention")
# Settings that change any family's computation, with the one value of each that is implemented.
_REQUIRED: dict[str, Any] = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
_SIZES_OF_EVERY_FAMILY = (
    "num_hidden_layers",
    "hidden_size",
    "vocab_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_MOST_BY_DEFAULT = 4096  # of heads or experts, and of a head's channels
_MOST = {
    "num_hidden_layers": 1024,
    "hidden_size": 1 << 20,
    "vocab_size": 1 << 24,
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 1 << 22),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank"], 1 << 20),
}


def parse_config(stored: dict[str, Any]) -> Any:
    """Return transformers' config of a model of a supported family. No code of the model's is run."""
    from transformers import CONFIG_MAPPING

    family = stored.get("model_type")
    if family not in FAMILIES:
        raise UserError(f"the architecture {family} is not supported, only {', '.join(FAMILIES)}")
    refuse(_size_faults(stored.get("text_config") or stored, FAMILIES[family]))
    known_type = FAMILIES[family].config_type or family
    try:
        config = CONFIG_MAPPING[known_type].from_dict(copy.deepcopy(stored) | {"model_type": known_type})
    except Exception as error:  # its validators raise classes of their own
        raise UserError(f"transformers cannot read its config.json: {' '.join(str(error).split())}") from None
    config.model_type = family
    return config


def _size_faults(stored: dict[str, Any], architecture: Architecture) -> Iterator[str]:
    """Yield the sizes in a config.json that the family reads, and that no model can have."""
    for name in *_SIZES_OF_EVERY_FAMILY, *sorted(architecture.size_keys):
        most = _MOST.get(name, _MOST_BY_DEFAULT)
        size = stored.get(name)
        if size is not None and not (type(size) is int and 1 <= size <= most):
            yield f"config.json has {name}={size!r:.40}, which should be a whole number from 1 to {most}"


def unsupported(config: Any) -> Iterator[str]:
    if config.model_type not in FAMILIES:
        yield f"the architecture {config.model_type} is not supported, only {', '.join(FAMILIES)}"
        return
    architecture = FAMILIES[config.model_type]
    text = config.get_text_config()
    for setting, value in (_REQUIRED | dict(architecture.required)).items():
        if setting not in architecture.free and getattr(text, setting, value) != value:
            yield f"the model's {setting}={getattr(text, setting)} is not supported, only {value}"
    yield from _quantization_faults(getattr(config, "quantization_config", None))
    for layer_type in dict.fromkeys(layer_types(text)):
        if layer_type not in _LAYER_TYPES:
            yield f"the model's layer type {layer_type} is not supported, only {', '.join(_LAYER_TYPES)}"
            continue
        parameters = _rope_parameters(text, layer_type)
        if parameters["rope_type"] not in _ROPE_TYPES:
            yield f"the model's RoPE type {parameters['rope_type']} is not supported, only {', '.join(_ROPE_TYPES)}"
        if parameters.get("partial_rotary_factor", 1) != 1 and "partial_rotary_factor" not in architecture.free:
            yield "the model's partial_rotary_factor is not supported"
    if text.num_attention_heads % text.num_key_value_heads:
        yield "the model's num_key_value_heads should divide its num_attention_heads"
    if "linear_num_key_heads" in architecture.size_keys and text.linear_num_value_heads % text.linear_num_key_heads:
        yield "the model's linear_num_key_heads should divide its linear_num_value_heads"
    if "num_experts_per_tok" in architecture.size_keys and text.num_experts_per_tok > count_experts(text):
        yield f"the model's num_experts_per_tok={text.num_experts_per_tok} is over its {count_experts(text)} experts"


def _quantization_faults(quantization: dict[str, Any] | None) -> Iterator[str]:
    if quantization is None:
        return
    method = quantization.get("quant_method")
    if method != "mxfp4" and not (method == "fp8" and len(quantization.get("weight_block_size") or ()) == 2):
        yield f"the model's quantization_config ({method}) is not supported, only FP8 in blocks and MXFP4"


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def layer_types(config: Any) -> list[str]:
    """Return each layer's type. A family without such a list has its window, if any, in all layers."""
    return getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers


def context_length(config: Any) -> int:
    parameters = _rope_parameters(config, "full_attention")
    # Llama 3's factor scales frequencies, and says nothing of length. Gemma's is in its stated length already.
    if parameters["rope_type"] not in ("linear", "yarn") or parameters is not config.rope_parameters:
        return config.max_position_embeddings
    original_length = parameters.get("original_max_position_embeddings", config.max_position_embeddings)
    return max(config.max_position_embeddings, int(original_length * (parameters.get("factor") or 1)))


def rope(config: Any, layer_type: str) -> Rope:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = _rope_parameters(config, layer_type)
    if parameters["rope_type"] == "default":
        channels = int(head_size(config) * parameters.get("partial_rotary_factor", 1))
        frequencies = 1 / parameters["rope_theta"] ** (torch.arange(0, channels, 2).float() / channels)
        return Rope(tuple(frequencies.tolist()), 1.0, parameters["rope_theta"])
    own_type = None if parameters is config.rope_parameters else layer_type
    frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, layer_type=own_type)
    return Rope(tuple(frequencies.tolist()), scale, parameters["rope_theta"])


def _rope_parameters(config: Any, layer_type: str) -> dict[str, Any]:
    """Return the RoPE of a type of layer. Most families have one for all types."""
    return config.rope_parameters.get(layer_type, config.rope_parameters)
