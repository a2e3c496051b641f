"""Find the values of a config that are read from the environment, so that they can be saved as they were written."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from megaflow.config.secrets import each_text

_ENVIRONMENT = "${oc.env:"
_CARRIED = re.compile(r"\$\{carried:'([0-9a-f]+)'\}")
_REFERENCE = re.compile(r"(?<!\\)\$\{([\w.]+)\}")


def environment_interpolations(tree: DictConfig, values: Mapping[str, Any]) -> list[list[Any]]:
    """Return the path, the written form and the value of each. `values` are those of the keys that have resolved."""
    raw = OmegaConf.to_container(tree)
    if _ENVIRONMENT not in str(raw) and not _CARRIED.search(str(raw)):
        return []
    return [found for key, value in values.items() for found in _within(key.split("."), _written(raw, key), value)]


def carried(written: Any, value: Any) -> str:
    """Return an interpolation that gives the value on another machine, and is still saved there as it was written."""
    return f"${{carried:'{json.dumps({'written': written, 'value': value}).encode().hex()}'}}"


def _unpacked(text: str) -> dict[str, Any]:
    return dict(json.loads(bytes.fromhex(text)))


OmegaConf.register_new_resolver("carried", lambda text: _unpacked(text)["value"], replace=True)


def _within(path: list[Any], written: Any, value: Any) -> Iterator[list[Any]]:
    if isinstance(written, dict) and isinstance(value, dict):
        for name in written.keys() & value.keys():
            yield from _within([*path, name], written[name], value[name])
    elif found := _CARRIED.fullmatch(str(written)):
        yield [path, _unpacked(found[1])["written"], value]
    elif _ENVIRONMENT in str(written):
        yield [path, written, value]


def _written(raw: Any, key: str) -> Any:
    """Return a key's unresolved value, in which each reference to another key is replaced by that key's."""
    node = raw
    for name in key.split("."):
        if isinstance(node, str):
            node = _expanded(raw, node)
        if not isinstance(node, dict) or name not in node:
            return f"${{{key}}}"
        node = node[name]
    return each_text(node, lambda name, text: _expanded(raw, text))


def _expanded(raw: Any, text: str) -> Any:
    if whole := _REFERENCE.fullmatch(text):
        return _written(raw, whole[1])
    return _REFERENCE.sub(lambda reference: str(_written(raw, reference[1])), text)
