"""The keys under `roles.NAME`, by which one role departs from the section that it shares with another."""

import difflib
import operator
from typing import Any, NamedTuple

from megaflow.config.keys import KEYS, flatten, is_known, with_values
from megaflow.config.schema import Config


class RoleKeys(NamedTuple):
    values: Any  # the section, with the role's own values in place of those that it sets
    faults: list[str]


def role_keys(config: Config, role: str, section: str) -> RoleKeys:
    own = config.roles.get(role) or {}
    values = {}
    faults = []
    for key, value in flatten(section, own):
        if not is_known(key):  # as in the section itself, further options of Megatron's may have verl's spelling
            key = key.replace(".override_transformer_config.", ".transformer_kwargs.")
        name = key.removeprefix(section).removeprefix(".")
        if not name:
            faults.append(f"roles.{role}={value} should hold keys, such as roles.{role}.megatron.param_offload")
        elif not is_known(key):
            faults.append(f"roles.{role}.{name} is not one of the keys that {section} has{_hint(role, section, name)}")
        else:
            try:
                values[name] = KEYS[key].convert(value) if key in KEYS else value
            except ValueError as error:
                faults.append(f"roles.{role}.{name}={value} {error}")
    return RoleKeys(with_values(operator.attrgetter(section)(config), values), faults)


def _hint(role: str, section: str, name: str) -> str:
    names = [key.removeprefix(f"{section}.") for key in KEYS if key.startswith(f"{section}.")]
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"; did you mean roles.{role}.{nearest[0]}?" if nearest else ""
