"""Compose a config: the schema's defaults, then a recipe and its defaults list, then `key=value` overrides."""

import dataclasses
import operator
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megaflow.config.effort import limited_effort
from megaflow.config.keys import KEYS, SOURCES, VERL_PREFIX, flatten, is_known, unknown_key_fault, with_values
from megaflow.config.recipe import RECIPES, chooses_from_group, compose_recipe, find_recipe, recipe_text
from megaflow.config.saved import environment_interpolations
from megaflow.config.schema import Config
from megaflow.config.secrets import learn_secrets
from megaflow.config.verl.translate import Translation, is_foreign, renamed, translate
from megaflow.errors import UserError, refuse

setup_globals()  # Hydra's resolvers, such as ${now:}, also without a recipe
OmegaConf.register_new_resolver("recipes", lambda: str(RECIPES), replace=True)


type Overrides = Sequence[str] | Mapping[str, Any]  # `key=value` as on the command line, or values by their keys
type Recipe = str | os.PathLike[str] | None


def as_typed(settings: Iterable[tuple[str, Any]], source: str) -> Iterator[tuple[str, Any]]:
    """Yield the settings, with each number or boolean under a key for text replaced by its spelling in `source`."""
    for key, value in settings:
        if type(value) in (int, float, bool) and _holds_text(key):
            name = re.escape(key.rpartition(".")[2])
            spellings = re.findall(rf"""\b{name}["']?\s*[:=]\s*([\w.:+-]+)""", source)
            value = next((spelling for spelling in reversed(spellings) if _reads_as(spelling, value)), value)
        yield key, value


def _holds_text(key: str) -> bool:
    if key not in KEYS or KEYS[key].is_mapping:
        return False
    return KEYS[key].type is str or str in get_args(KEYS[key].type) or key.endswith(("_files", "path"))


def _reads_as(spelling: str, number: float) -> bool:
    """Say whether a text spells a number. Only YAML reads octal numbers, and only Python one such as 1e5."""
    try:
        return yaml.safe_load(spelling) == number or float(spelling) == number
    except (ValueError, yaml.YAMLError):
        return False


class Loaded(NamedTuple):
    config: Config  # with the default in place of each faulty value
    faults: list[str]
    translation: Translation
    overridden: frozenset[str] = frozenset()  # the keys that the overrides set to something other than null

    def accepted(self) -> Config:
        """Return the config and print its notes, or raise all of its faults."""
        refuse(self.faults)
        for line in self.translation.notes():
            print(f"note: {line}", file=sys.stderr)
        return self.config


def load_config(recipe: Recipe = None, overrides: Overrides = ()) -> Config:
    """Compose a config, or raise all of its faults. `recipe` is a shipped recipe's name or a YAML file's path."""
    return read_settings(recipe, overrides).accepted()


def read_settings(recipe: Recipe, overrides: Overrides | None) -> Loaded:
    """Compose a config as `load_config` does, but return its faults and notes with it."""
    if not isinstance(recipe, str | os.PathLike | None):
        raise UserError(f"the recipe should be a name or a path, not a {type(recipe).__name__}; keys come after it")
    if isinstance(overrides, str) or not isinstance(overrides, Sequence | Mapping | None):
        raise UserError(f"the config should be a dict of keys, such as {{'model.path': ...}}, not {overrides!r:.60}")
    with limited_effort(f"the recipe {recipe}" if recipe else "the config"):
        return _read_settings(recipe, overrides or ())


def _read_settings(recipe: Recipe, overrides: Overrides) -> Loaded:
    path = None if recipe is None else find_recipe(os.fspath(recipe))
    choices, overriding, faults = _read_overrides(overrides, path)
    settings = list(as_typed(flatten("", compose_recipe(path, choices)), recipe_text(path))) if path else []
    settings += overriding

    learn_secrets(dict(settings))  # a fault's message may quote a value
    tree = _defaults()
    translation = Translation()
    foreign = []
    settings = list(renamed(settings, translation))
    for key, value in settings:
        if not is_foreign(key):
            faults += filter(None, [_assign(tree, key, value)])
            continue
        foreign.append(key)
        if not is_known(key) and not _keys_below(key):  # other values may interpolate it
            with suppress(OmegaConfBaseException):
                OmegaConf.update(tree, key, value, merge=False)
    within_our_mappings = {key: value for key, value in settings if key in foreign and is_known(key)}

    def read(key: str) -> Any:
        """Return a key's value. What cannot be resolved rests on verl's own defaults, and counts as unset."""
        with suppress(OmegaConfBaseException, AttributeError):
            return _resolve(tree, key)
        return within_our_mappings.get(key)

    given = {key for key, value in settings if value is not None}
    translation.given = set(given)
    for key, value in translate(dict.fromkeys(foreign), given, read, translation):
        _assign(tree, key, value)
        translation.given.add(key)
    values = {}
    unread_of_profiler: list[str] = []
    for key in KEYS:
        # verl's scripts fill the profiler's keys from variables that are mostly unset, and no result depends on them.
        problems = unread_of_profiler if "profiler." in key else faults
        try:
            values[key] = KEYS[key].convert(_resolve(tree, key))
        except OmegaConfBaseException as error:
            problems.append(f"{key}: {str(error).splitlines()[0]}")
        except RecursionError:
            problems.append(f"{key} contains itself")
        except ValueError as error:
            if key in dict(settings) or key not in SOURCES:  # an inherited fault is reported at its source
                problems.append(f"{key}={_resolve(tree, key)} {error}")
    translation.remarks += [f"{problem}, so it is passed over" for problem in unread_of_profiler]
    learn_secrets(values)
    config = Config(interpolations=environment_interpolations(tree, values))
    overridden = frozenset(key for key, value in renamed(overriding, Translation()) if value is not None)
    return Loaded(with_values(config, values), faults + translation.faults, translation, overridden)


def _read_overrides(overrides: Overrides, recipe: Path | None) -> tuple[list[str], list[tuple[str, Any]], list[str]]:
    """Return the choices among Hydra's config groups, the other settings, and the faults of those left unread."""
    choices = []
    settings: list[tuple[str, Any]] = []
    faults = []
    for entry in overrides:
        try:
            text = f"{entry}={overrides[entry]}" if isinstance(overrides, Mapping) else str(entry)
            if chooses_from_group(text, recipe):
                choices.append(text)
            elif isinstance(overrides, Mapping):
                settings += flatten(str(entry).lstrip("+"), _plain(overrides[entry], entry))
            else:
                settings += as_typed(flatten(*_parse(text)), text)
        except UserError as error:
            faults.append(str(error))
    return choices, settings, faults


def _plain(value: Any, key: str) -> Any:
    """Return a Python value as YAML would have it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item, key) for item in value]
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers
        return value.tolist()
    if not isinstance(value, str | int | float | None):
        raise UserError(f"{key} should be text, a number, a list or a dict, not a {type(value).__name__}")
    return value


def _parse(text: str) -> tuple[str, Any]:
    key, equals, value = text.lstrip("+").partition("=")
    if not equals or not key:
        raise UserError(f"{text!r} is not of the form key=value")
    if key.endswith("chat_template") and not value.startswith(("'", '"')) and ("{{" in value or "{%" in value):
        return key, value  # Jinja's braces and commas are not Hydra's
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
    if is_known(key):
        try:
            # Writing below a mapping that still follows another would change that other.
            parent, _, name = key.rpartition(".")[0].rpartition(".")
            if f"{parent}.{name}" in SOURCES and OmegaConf.is_interpolation(OmegaConf.select(tree, parent), name):
                OmegaConf.select(tree, parent)[name] = {}
            OmegaConf.update(tree, key, value, merge=False)
        except OmegaConfBaseException as error:
            return f"{key}={value}: {str(error).splitlines()[0]}"
        return None
    if inside := _keys_below(key):
        return None if value is None else f"{key} is a section, but is set to {value!r:.40}; try {inside[0]}"
    return unknown_key_fault(key)


def _keys_below(section: str) -> list[str]:
    return [name for name in KEYS if name.startswith(f"{section}.")]


def _resolve(tree: DictConfig, key: str) -> Any:
    value = operator.attrgetter(key)(tree)
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if OmegaConf.is_config(value) else value
