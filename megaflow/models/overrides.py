"""A run's changes to a model's config.json, from `model.override_config`. The model's own files stay as they are."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megaflow.errors import UserError, refuse
from megaflow.models.configs import parse_config

_KEY = "model.override_config"
_OF_ROPE = "rope_parameters", "rope_scaling", "rope_theta"
# The weights, the tokenizer and the generation config would not follow these.
_FIXED = "model_type", "architectures", "quantization_config", "text_config", "eos_token_id", "auto_map"


def config_changes(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the changes that are set. One that is null is left out, as everywhere in a recipe."""
    return {name: value for name, value in given.items() if value is not None}


def changed_config(folder: Path, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents of a model's config.json with the changes, which are to its language model."""
    stored = json.loads((folder / "config.json").read_bytes())
    if not changes:
        return stored
    text = stored.get("text_config") or stored
    parsed = parse_config(stored).get_text_config()
    refuse(f"{_KEY}.{name} cannot be changed; edit a copy of the model's folder" for name in changes if name in _FIXED)
    unknown = [name for name in changes if name not in (*text, *parsed.to_dict(), *_OF_ROPE)]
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
    parameters = dict(present)
    for name in "rope_scaling", "rope_parameters":
        given = changes.get(name, {})
        if not isinstance(given, Mapping):
            raise UserError(f"{_KEY}.{name} should be a mapping, such as {{rope_type:yarn,factor:4}}")
        parameters |= dict(given) | ({"rope_type": given["type"]} if "type" in given else {})
    parameters.pop("type", None)
    parameters["rope_theta"] = changes.get("rope_theta", parameters["rope_theta"])
    is_scaled = parameters["rope_type"] != "default"
    if "factor" in parameters and not is_scaled:
        raise UserError(f"{_KEY} gives RoPE a factor, but no rope_type such as yarn")
    return {
        "rope_parameters": parameters,
        "rope_theta": parameters["rope_theta"],
        "rope_scaling": parameters if is_scaled else None,
    }
