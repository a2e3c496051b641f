"""Compose a config: the schema's defaults, then a recipe and its defaults list, then `key=value` overrides."""

import dataclasses
import difflib
import operator
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megaflow.config.keys import KEYS, SOURCES, VERL_PREFIX, flatten, with_values
from megaflow.config.schema import Config
from megaflow.errors import UserError, refuse

RECIPES = Path(str(resources.files("megaflow.configs")))
_MAX_RECIPE_BYTES = 1 << 20

setup_globals()  # Hydra's resolvers, such as ${now:}, also without a recipe
OmegaConf.register_new_resolver("recipes", lambda: str(RECIPES), replace=True)


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_config(recipe: str | None = None, overrides: Sequence[str] = ()) -> Config:
    """`recipe` is the name of a shipped recipe or a YAML file's path. All faults are reported together."""
    path = None if recipe is None else _find(recipe)
    choices = [text for text in overrides if _chooses_from_group(text, path)]
    faults: list[str] = []
    settings = list(flatten("", _compose(path, choices))) if path else []
    for text in overrides:
        if text not in choices:
            settings += flatten(*_parse(text))

    tree = _defaults()
    for key, value in settings:
        if fault := _assign(tree, key, value):
            faults.append(fault)
    values = {}
    for key in KEYS:
        try:
            values[key] = KEYS[key].convert(_resolve(tree, key))
        except OmegaConfBaseException as error:
            faults.append(f"{key}: {str(error).splitlines()[0]}")
        except ValueError as error:
            if key in dict(settings) or key not in SOURCES:  # an inherited fault is reported at its source
                faults.append(f"{key}={_resolve(tree, key)} {error}")
    refuse(faults)
    return with_values(Config(), values)


def _find(recipe: str) -> Path:
    for path in Path(recipe).expanduser(), RECIPES / recipe, RECIPES / f"{recipe}.yaml":
        if path.is_file():
            if path.stat().st_size > _MAX_RECIPE_BYTES:
                raise UserError(f"{path} is over 1 MB, too large for a recipe")
            return path.absolute()
    raise UserError(f"{recipe} is neither a file nor a shipped recipe ({', '.join(recipe_names())})")


def _chooses_from_group(text: str, recipe: Path | None) -> bool:
    """Whether an override such as `data=addition` names an option of a Hydra config group."""
    group, _, option = text.lstrip("+").partition("=")
    folders = [RECIPES, recipe.parent] if recipe else []
    return option.replace("-", "_").isidentifier() and any((f / group / f"{option}.yaml").is_file() for f in folders)


def _compose(path: Path, choices: list[str]) -> Any:
    try:
        content = OmegaConf.load(path)
        if not isinstance(content, DictConfig):
            raise UserError(f"{path} should hold keys and values, not a list")
        if "defaults" in content and "_self_" not in content.defaults:
            content.defaults.append("_self_")
        # Hydra finds files by the suffix .yaml alone, so the recipe goes in through its store.
        ConfigStore.instance().store("_recipe_", content)
        with initialize_config_dir(str(path.parent), version_base="1.3"):
            composed = compose("_recipe_", ["hydra.searchpath=[pkg://megaflow.configs]", *choices])
        return OmegaConf.to_container(composed)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(f"cannot read the recipe {path}: {error}") from None


def _parse(text: str) -> tuple[str, Any]:
    key, equals, value = text.lstrip("+").partition("=")
    if not equals or not key:
        raise UserError(f"{text!r} is not of the form key=value")
    try:
        override = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        if value.startswith(("[", "{", "'", '"')):
            raise UserError(f"cannot read the value in {text!r}: check its brackets and quotes") from None
        return key, value  # Hydra's grammar has no room for a plain path with brackets or non-ASCII letters
    if override.is_sweep_override():
        raise UserError(f"{text!r} has several values: write a list as [a,b], or quote text with commas")
    return key, override.value()


def _defaults() -> DictConfig:
    tree = OmegaConf.create(dataclasses.asdict(Config()))
    for key, source in SOURCES.items():
        OmegaConf.update(tree, key, f"${{{source}}}")
    # Recipes written for verl interpolate through its prefix.
    tree[VERL_PREFIX.rstrip(".")] = {name: f"${{{name}}}" for name in ("model", "actor", "ref", "rollout")}
    return tree


def _assign(tree: DictConfig, key: str, value: Any) -> str | None:
    """Set a key, or say why it cannot be set."""
    if key in KEYS or any(known.is_mapping and key.startswith(f"{name}.") for name, known in KEYS.items()):
        try:
            OmegaConf.update(tree, key, value, merge=False)
        except OmegaConfBaseException as error:
            return f"{key}={value}: {str(error).splitlines()[0]}"
        return None
    if inside := [name for name in KEYS if name.startswith(f"{key}.")]:
        return None if value is None else f"{key} is a section, but is set to {value!r:.40}; try {inside[0]}"
    nearest = difflib.get_close_matches(key, KEYS, n=1)
    return f"{key} is not a known key" + (f"; did you mean {nearest[0]}?" if nearest else "")


def _resolve(tree: DictConfig, key: str) -> Any:
    value = operator.attrgetter(key)(tree)
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if OmegaConf.is_config(value) else value
