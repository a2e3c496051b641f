"""The config as a run folder keeps it: a recipe that loads again, and that holds no secret."""

import dataclasses
import os
from typing import Any

import yaml

from megaflow.config.interpolations import carried
from megaflow.config.keys import KEYS, flatten
from megaflow.config.schema import Config
from megaflow.config.secrets import each_text, known_secrets, secrets_in

_SHORTEST_MATCHED = 6  # a shorter value may equal that of any variable
_AT_THIS_START = "# At this start, the environment gave:\n"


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
            _section(tree, path)[path[-1]] = carried(written, _section(values, path)[path[-1]])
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
