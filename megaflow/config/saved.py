"""The config as a run folder keeps it: a recipe that loads again, and that holds no secret."""

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from megaflow.config.keys import KEYS, flatten
from megaflow.config.schema import Config
from megaflow.config.secrets import each_text, known_secrets, secrets_in

_SHORTEST_MATCHED = 6  # a shorter value may equal that of any variable
_AT_THIS_START = "# At this start, the environment gave:\n"

_ENVIRONMENT = "${oc.env:"
_CARRIED = re.compile(r"\$\{carried:'([0-9a-f]+)'\}")
_REFERENCE = re.compile(r"(?<!\\)\$\{([\w.]+)\}")

OmegaConf.register_new_resolver("carried", lambda text: _unpacked(text)["value"], replace=True)


def to_yaml(config: Config, keep_secrets: bool = False) -> str:
    """Return the config as a recipe that gives the same config again.

    What was read from the environment is saved as it was written. A comment records the values that are no secrets.
    """
    if keep_secrets:
        return _dumped(_for_another_machine(config))
    tree = recorded_values(config)
    given = {}
    for path, written in _from_environment(config).items():
        if ".".join(map(str, path)) in KEYS:
            given[".".join(path)] = _section(tree, path)[path[-1]]
        _section(tree, path)[path[-1]] = each_text(written, _without_secrets, str(path[-1]))
    if not given:
        return _dumped(tree)
    return _dumped(tree) + _AT_THIS_START + "".join(f"# {line}\n" for line in _dumped(given).splitlines())


def recorded_values(config: Config) -> dict[str, Any]:
    """Return the config as nested dicts that may be shown, compared and sent to a tracker.

    In a free-form mapping, such as a reward's arguments, any value from the environment may be a secret. So it stays
    as it was written.
    """
    tree = each_text(each_text(_tree(config), _escaped), _without_secrets)
    for path, written in _from_environment(config).items():
        if ".".join(map(str, path)) not in KEYS:
            _section(tree, path)[path[-1]] = each_text(written, _without_secrets, str(path[-1]))
    return tree


def saved_values(text: str) -> dict[str, Any]:
    """Return the `recorded_values` of the config that `to_yaml` wrote, by their dotted keys."""
    comment = text.partition(f"\n{_AT_THIS_START}")[2]
    given = yaml.safe_load("\n".join(line.removeprefix("# ") for line in comment.splitlines()))
    return dict(flatten("", each_text(yaml.safe_load(text) or {}, _without_secrets))) | (given or {})


def _for_another_machine(config: Config) -> dict[str, Any]:
    values = _tree(config)
    tree = each_text(values, _escaped)
    for path, written in _from_environment(config).items():
        if ".".join(map(str, path)) not in KEYS:
            _section(tree, path)[path[-1]] = _carried(written, _section(values, path)[path[-1]])
    return tree


def _tree(config: Config) -> dict[str, Any]:
    tree = dataclasses.asdict(config)
    del tree["interpolations"]
    return tree


def _from_environment(config: Config) -> dict[tuple[Any, ...], Any]:
    """Return how each value from the environment was written, by its path, unless the run has changed it since."""
    tree = each_text(_tree(config), lambda name, text: text)
    return {
        tuple(path): written
        for path, written, value in config.interpolations
        if _section(tree, path).get(path[-1]) == each_text(value, lambda name, text: text)
    }


def _section(tree: dict[str, Any], path: Any) -> dict[Any, Any]:
    """Return the mapping that holds the path's last name."""
    for name in path[:-1]:
        tree = tree[name] if isinstance(tree.get(name), dict) else {}
    return tree


def _dumped(tree: dict[str, Any]) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def _escaped(name: str, text: str) -> str:
    return text.replace("${", r"\${")


def _without_secrets(name: str, text: str) -> str:
    """Hide a text's secrets. One from the environment is read from there again; for any other, `???` asks for it."""
    secrets = secrets_in(name, text)
    if not secrets:
        return text
    variables = {value: name for name, value in os.environ.items() if len(value) >= _SHORTEST_MATCHED}
    variables |= {value: name for value, name in known_secrets().items() if os.environ.get(name) == value}
    for secret in sorted([text, *secrets], key=len, reverse=True):
        if secret in variables:
            text = text.replace(secret, f"${{oc.env:{variables[secret]}}}")
        elif secret in secrets and secret in text:
            return "???"
    return text


def environment_interpolations(tree: DictConfig, values: Mapping[str, Any]) -> list[list[Any]]:
    """Return the path, the written form and the value of each of `values` that is read from the environment."""
    raw = OmegaConf.to_container(tree)
    if _ENVIRONMENT not in str(raw) and not _CARRIED.search(str(raw)):
        return []
    return [found for key, value in values.items() for found in _within(key.split("."), _written(raw, key), value)]


def _carried(written: Any, value: Any) -> str:
    """Return an interpolation that gives the value on another machine, and is still saved there as it was written."""
    return f"${{carried:'{json.dumps({'written': written, 'value': value}).encode().hex()}'}}"


def _unpacked(text: str) -> dict[str, Any]:
    return dict(json.loads(bytes.fromhex(text)))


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
