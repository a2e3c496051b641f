"""A run's changes to a model's config.json, from `model.override_config`. The model's own files stay as they are."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megaflow.errors import UserError, refuse
from megaflow.models.configs import parse_config

_KEY = "model.override_config"
_OF_ROPE = "rope_parameters", "rope_scaling", "rope_theta"
_OF_SCALING = (
    "factor original_max_position_embeddings attention_factor beta_fast beta_slow mscale mscale_all_dim truncate "
    "low_freq_factor high_freq_factor"
).split()
# The weights, the tokenizer and the generation config would not follow these.
_FIXED = "model_type", "architectures", "quantization_config", "text_config", "eos_token_id", "auto_map"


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
