"""The config as a run folder keeps it."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from megaflow.config.keys import flatten
from megaflow.config.schema import Config
from megaflow.config.secrets import secret_variables, secrets_in


def to_yaml(config: Config, keep_secrets: bool = False) -> str:
    """Return the config as a recipe that gives the same config again."""
    tree = _each_text(dataclasses.asdict(config), _escaped)
    tree = tree if keep_secrets else _each_text(tree, _without_secrets)
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def changes_since(saved: Path, config: Config) -> list[str]:
    """Return how a config differs from the one that `to_yaml` saved in a file, if that is still there and readable."""
    try:
        before = dict(flatten("", _each_text(yaml.safe_load(saved.read_bytes()), _without_secrets)))
    except (OSError, yaml.YAMLError):
        return []
    after = dict(flatten("", yaml.safe_load(to_yaml(config))))
    changed = [key for key in after if key in before and before[key] != after[key]]
    expected = ("trainer.resume_", "trainer.stop_after_step")
    return [f"{key} from {before[key]} to {after[key]}" for key in changed if not key.startswith(expected)]


def _each_text(tree: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    if isinstance(tree, dict):
        return {key: _each_text(item, change, str(key)) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [_each_text(item, change, name) for item in tree]
    if type(tree) is int and (changed := change(name, str(tree))) != str(tree):  # a password of digits
        return changed
    return change(name, tree) if isinstance(tree, str) else tree


def _escaped(name: str, text: str) -> str:
    return text.replace("${", r"\${")


def _without_secrets(name: str, text: str) -> str:
    """Hide a text's secrets. One from the environment is read from there again; for any other, `???` asks for it."""
    for secret in secrets_in(name, text) if "${oc.env:" not in text else ():
        variables = {value: name for name, value in os.environ.items()} | secret_variables()
        if secret not in variables:
            return "???"
        text = text.replace(secret, f"${{oc.env:{variables[secret]}}}")
    return text
