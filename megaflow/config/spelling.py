"""Give a key that holds text the spelling that it was typed in. YAML and Hydra read the name 1.10 as the number 1.1."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, get_args

import yaml

from megaflow.config.keys import KEYS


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
    """YAML alone knows octal numbers, and Python alone one such as 1e5."""
    try:
        return yaml.safe_load(spelling) == number or float(spelling) == number
    except (ValueError, yaml.YAMLError):
        return False
