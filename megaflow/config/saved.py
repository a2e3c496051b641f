"""The config as a run folder keeps it."""

import dataclasses
from pathlib import Path
from typing import Any

import yaml

from megaflow.config.keys import flatten
from megaflow.config.schema import Config


def to_yaml(config: Config) -> str:
    """The config as a recipe that gives the same config again."""
    return yaml.safe_dump(_escaped(dataclasses.asdict(config)), sort_keys=False, allow_unicode=True)


def changes_since(saved: Path, config: Config) -> list[str]:
    """How a config differs from the one that `to_yaml` saved in a file, if that is still there and readable."""
    try:
        before = dict(flatten("", yaml.safe_load(saved.read_bytes())))
    except (OSError, yaml.YAMLError):
        return []
    after = dict(flatten("", yaml.safe_load(to_yaml(config))))
    changed = [key for key in after if key in before and before[key] != after[key]]
    expected = ("trainer.resume_", "trainer.stop_after_step")
    return [f"{key} from {before[key]} to {after[key]}" for key in changed if not key.startswith(expected)]


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
