"""The keys that a role has under a name of the user's, such as `roles.NAME`, over the values of a section."""

import operator
from typing import Any, NamedTuple

from megaflow.config.keys import flatten, keys_of, nearest_key, with_values
from megaflow.config.schema import Config
from megaflow.config.schema.distillation import TeacherConfig

_FREE_OPTIONS = "megatron.transformer_kwargs."


class RoleKeys(NamedTuple):
    values: Any  # the section, with the role's own values in place of those that it sets
    faults: list[str]


def role_keys(config: Config, role: str, section: str) -> RoleKeys:
    return _over(operator.attrgetter(section)(config), config.roles.get(role), f"roles.{role}", section)


def teacher_keys(config: Config, name: str) -> RoleKeys:
    own = config.distillation.teacher_models.get(name)
    return _over(TeacherConfig(), own, f"distillation.teacher_models.{name}", "a teacher")


def _over(section: Any, own: Any, prefix: str, owner: str) -> RoleKeys:
    if own and not isinstance(own, dict):
        return RoleKeys(section, [f"{prefix}={own} should hold keys, such as {prefix}.megatron.param_offload"])
    kind: type = type(section)
    keys = keys_of(kind)
    values = {}
    faults = []
    for name, value in flatten("", own or {}):
        if name not in keys:  # as in the section itself, further options of Megatron's may have verl's spelling
            name = name.replace("megatron.override_transformer_config.", _FREE_OPTIONS)
        if name.startswith(_FREE_OPTIONS):
            values[name] = value
        elif name not in keys:
            nearest = nearest_key(name, keys)
            hint = f"; did you mean {prefix}.{nearest}?" if nearest else ""
            faults.append(f"{prefix}.{name} is not one of the keys that {owner} has{hint}")
        else:
            try:
                values[name] = keys[name].convert(value)
            except ValueError as error:
                faults.append(f"{prefix}.{name}={value} {error}")
    return RoleKeys(with_values(section, values), faults)
