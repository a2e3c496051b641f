"""The schema as a flat table of dotted keys, and the conversion of values to each key's type."""

import dataclasses
import difflib
import math
import operator
import typing
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from megaflow.config.schema import INHERITED, Config
from megaflow.config.schema.distillation import TeacherConfig

VERL_PREFIX = "actor_rollout_ref."
# The rules that limit a number, each with its test and its words in a message.
_BOUNDS = {
    "least": (operator.ge, "at least"),
    "most": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
# The keys and sections that `generate` and `eval` read. An override of any other is refused.
_READ_BY_BOTH = """
    data.path data.output_path data.prompt_key data.response_key data.reward_fn_key data.data_source_key
    data.reward_model_key data.ground_truth_key data.max_response_length data.apply_chat_template_kwargs
    data.text_as_chat model.path model.dtype model.custom_chat_template model.trust_remote_code placement.timeout_s
    trainer.device trainer.nnodes trainer.n_gpus_per_node trainer.call_timeout_s trainer.max_logprob_gap
"""
_READ_ONLY_BY = {
    "generate": """
        data.train_files data.max_prompt_length data.filter_overlong_prompts data.truncation model.override_config
        rollout.n rollout.temperature rollout.top_p rollout.top_k rollout.deterministic rollout.max_model_len
        rollout.tensor_model_parallel_size rollout.data_parallel_size rollout.expert_parallel_size
        rollout.replicas_per_gpu rollout.gpu_memory_utilization rollout.max_num_seqs rollout.engine_kwargs
        rollout.agent rollout.multi_turn trainer.seed
    """,
    "eval": """
        reward.scorer reward.custom_reward_function reward.reward_manager reward.reward_kwargs reward.reward_model
        reward.num_workers reward.max_concurrent reward.timeout_s reward.max_timeout_share reward.max_error_share
        reward.failure_score judge
    """,
}
_FREE_OPTIONS = "megatron.transformer_kwargs."


class Key(NamedTuple):
    type: Any
    default: Any
    rules: Mapping[str, Any]

    @property
    def is_mapping(self) -> bool:
        """Say whether users name the keys below this one themselves."""
        return typing.get_origin(self.type) is dict

    def convert(self, value: Any) -> Any:
        """Return the value in this key's type. Raises ValueError with the rule that it breaks."""
        types = typing.get_args(self.type) or (self.type,)
        if isinstance(value, bool) and (int in types or float in types):
            raise ValueError("should be a number")
        if isinstance(value, int | float) and str in types and not self.is_mapping:
            value = str(value)
        if isinstance(value, str) and self.type in (tuple[str, ...], tuple[str, ...] | None):
            value = [value]
        if isinstance(value, int) and self.type == tuple[int, ...] | None:
            value = [value]
        try:
            value = _adapter(self.type).validate_python(value)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Input ")) from None
        for item in value if isinstance(value, tuple) else [value]:
            self._check(item)
        return value

    def _check(self, value: Any) -> None:
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError("should be a finite number")
        for rule, (holds, words) in _BOUNDS.items():
            if rule in self.rules and value is not None and not holds(value, self.rules[rule]):
                raise ValueError(f"should be {words} {self.rules[rule]}")
        if value is not None and "among" in self.rules:
            chosen = [part.strip() for part in value.split(",")] if self.rules.get("several") else [value]
            if any(choice not in self.rules["among"] for choice in chosen):
                raise ValueError(f"should be one of {', '.join(self.rules['among'])}")


_adapter = cache(TypeAdapter)


def _walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Key]]:
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from _walk(value, f"{prefix}{field.name}.")
        elif field.compare:
            yield prefix + field.name, Key(field.type, value, field.metadata)


@cache
def keys_of(section: type) -> dict[str, Key]:
    """Return the keys of a section's class, by their names within it."""
    return dict(_walk(section()))


KEYS = keys_of(Config)
_MAPPINGS = tuple(f"{name}." for name, key in KEYS.items() if key.is_mapping)


def keys_read_by(command: str) -> list[str]:
    """Return the keys that `generate` or `eval` reads."""
    starts = tuple(f"{name}." for name in (_READ_BY_BOTH + _READ_ONLY_BY[command]).split())
    return [key for key in KEYS if f"{key}.".startswith(starts)]


def is_known(key: str) -> bool:
    return key in KEYS or key.startswith(_MAPPINGS)


def unknown_key_fault(key: str) -> str:
    nearest = nearest_key(key, KEYS)
    return f"{key} is not a known key" + (f"; did you mean {nearest}?" if nearest else "")


def nearest_key(key: str, known: Iterable[str]) -> str | None:
    """Return the key that may have been meant. Its last name has to be alike too, since a section is long in common."""
    own_name = key.rpartition(".")[2]
    least = 0.75 if len(own_name) > 2 else 0.6  # one slip is much of a short name
    alike = [name for name in known if difflib.get_close_matches(own_name, [name.rpartition(".")[2]], cutoff=least)]
    return next(iter(difflib.get_close_matches(key, alike, n=1)), None)


def flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    key = key.removeprefix(VERL_PREFIX)
    if isinstance(value, dict) and not (key in KEYS and not KEYS[key].is_mapping) and (value or key not in KEYS):
        for name, item in value.items():
            yield from flatten(f"{key}.{name}" if key else str(name), item)
    else:
        yield key, value


def _source_of(key: str) -> str | None:
    for heir, source in INHERITED.items():
        if key == heir or key.startswith(f"{heir}."):
            return source + key.removeprefix(heir)
    return None


SOURCES = {key: source for key in KEYS if (source := _source_of(key))}


def with_values[Section](section: Section, values: Mapping[str, Any]) -> Section:
    """Return a copy of a frozen config, with the values of some dotted keys replaced."""
    changes: dict[str, Any] = {}
    for key, value in values.items():
        name, _, rest = key.partition(".")
        if rest:
            changes[name] = with_values(changes.get(name, _inner(section, name)), {rest: value})
        else:
            changes[name] = value
    if isinstance(section, dict):
        return section | changes  # type: ignore[return-value]
    return dataclasses.replace(section, **changes)  # type: ignore[type-var]


def _inner(section: Any, name: str) -> Any:
    """Return the section of this name. In a free-form mapping, whatever is not a mapping counts as an empty one."""
    if not isinstance(section, dict):
        return getattr(section, name)
    return section[name] if isinstance(section.get(name), dict) else {}


class RoleKeys(NamedTuple):
    values: Any  # the section, with the role's own values in place of those that it sets
    faults: list[str]


def role_keys(config: Config, role: str, section: str) -> RoleKeys:
    """Return a section of the config, with what a flow's own role sets under `roles.NAME`."""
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
