"""Read a model's config.json with a run's overrides, and find what in it the engines cannot honour."""

import copy
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megaflow.errors import UserError, refuse
from megaflow.models.architecture import Architecture, Rope
from megaflow.models.blocks import count_experts
from megaflow.models.families import FAMILIES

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
_KEY = "model.override_config"
_OF_ROPE = "rope_parameters", "rope_scaling", "rope_theta"
_OF_SCALING = (
    "factor original_max_position_embeddings attention_factor beta_fast beta_slow mscale mscale_all_dim truncate "
    "low_freq_factor high_freq_factor"
).split()
# The weights, the tokenizer and the generation config would not follow these.
_FIXED = "model_type", "architectures", "quantization_config", "text_config", "eos_token_id", "auto_map"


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


def changed_config(folder: Path, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents of a model's config.json with the changes, which are to its language model."""
    stored = json.loads((folder / "config.json").read_bytes())
    if not changes:
        return stored
    text = stored.get("text_config") or stored
    parsed = parse_config(stored).get_text_config()
    refuse(f"{_KEY}.{name} cannot be changed; edit a copy of the model's folder" for name in changes if name in _FIXED)
    known = *text, *parsed.to_dict(), *_OF_ROPE
    unknown = [name for name, value in changes.items() if value and name not in known]  # what it lacks is off anyway
    refuse(f"{_KEY}.{name} is not a setting of this model's config.json" for name in unknown)
    changed = text | changes
    if any(name in changes for name in _OF_ROPE):
        changed |= _rope_in_both_spellings(parsed.rope_parameters, changes)
    return stored | {"text_config": changed} if text is not stored else changed


def link_with_config(folder: Path, config: Mapping[str, Any], view: Path) -> None:
    """Fill the folder `view` with links to a model's files, and with another config.json."""
    for path in folder.iterdir():
        if path.name != "config.json":
            (view / path.name).symlink_to(path)
    (view / "config.json").write_text(json.dumps(config))


def _rope_in_both_spellings(present: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Given only `rope_scaling`, transformers would drop a base that the file has inside `rope_parameters`."""
    if "rope_theta" not in present:
        raise UserError(f"{_KEY} cannot change a RoPE that differs between layers; edit a copy of the model's folder")
    given = _given_rope(changes)
    rope_type = given.get("rope_type", present["rope_type"])
    is_scaled = rope_type != "default"
    dropped = () if rope_type == present["rope_type"] else _OF_SCALING
    parameters = {name: value for name, value in present.items() if name not in (*dropped, "type")} | given
    if is_scaled != ("factor" in parameters):
        raise UserError(f"{_KEY} should give RoPE both a factor and a rope_type such as yarn, or neither")
    return {
        "rope_parameters": parameters,
        "rope_theta": parameters["rope_theta"],
        "rope_scaling": parameters | {"type": rope_type} if is_scaled else None,  # some models' own code reads `type`
    }


def _given_rope(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the changes to RoPE under today's names. A null turns its scaling off."""
    given = {"rope_theta": changes["rope_theta"]} if "rope_theta" in changes else {}
    for key in (key for key in ("rope_scaling", "rope_parameters") if key in changes):
        settings = changes[key] or {"rope_type": "default"}
        if not isinstance(settings, Mapping):
            raise UserError(f"{_KEY}.{key} should be a mapping, such as {{rope_type:yarn,factor:4}}")
        given |= {"rope_type" if name == "type" else name: value for name, value in settings.items()}
    for name, value in given.items():
        if name not in ("rope_type", "rope_theta", *_OF_SCALING):
            raise UserError(f"{_KEY} gives RoPE the setting {name}, which is none of {', '.join(_OF_SCALING)}")
        if name not in ("rope_type", "truncate") and not (type(value) in (int, float) and value > 0):
            raise UserError(f"{_KEY} gives RoPE {name}={value!r}, which should be a number above 0")
    return given
