"""Apply `rules.yaml`, and convert the values of verl's keys that have a counterpart in another form."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

import yaml

from megaflow.config.keys import is_known
from megaflow.config.schema import VERL_PPO_FLOW, VERL_SFT_FLOW
from megaflow.config.verl.asynchrony import ASYNCHRONOUS_KEYS, asynchronous_settings
from megaflow.errors import UserError

type Setting = tuple[str, Any]

_RULES = yaml.load(resources.files(__package__).joinpath("rules.yaml").read_bytes(), yaml.CSafeLoader)
_ARE_OFF = "they belong to features that are off, or ask for what is so anyway"
_SGLANG = "rollout.engine_kwargs.sglang"
_OTHER_ENGINES = ("rollout.engine_kwargs.vllm", "rollout.engine_kwargs.trtllm")
_OF_RL = ("rollout.", "algorithm.adv_estimator", "reward.", "critic.")
_LENGTHS = {"rollout.prompt_length": "data.max_prompt_length", "rollout.response_length": "data.max_response_length"}
_OVERRIDE = ".megatron.override_transformer_config."
_KWARGS = ".megatron.transformer_kwargs."
_ENGINES = ("model_engine", "*.strategy", "rollout.name")
_WHEN_FALSE: dict[str, Setting] = {
    "rollout.val_kwargs.do_sample": ("rollout.val_kwargs.temperature", 0),
    "rollout.enable_chunked_prefill": (f"{_SGLANG}.chunked_prefill_size", -1),
    "rollout.enable_prefix_caching": (f"{_SGLANG}.disable_radix_cache", True),
}
_CONVERTED = (
    *_ENGINES,
    *(f"{role}.{key}" for role in ("actor", "critic") for key in ("use_dynamic_bsz", "optim.min_lr_ratio")),
    *("model.enable_gradient_checkpointing", "critic.model.enable_gradient_checkpointing"),
    *_WHEN_FALSE,
    *_LENGTHS,
    "rollout.do_sample",
    *ASYNCHRONOUS_KEYS,
)
# verl's names for its own ways of moving weights.
_TRANSPORTS = ("naive", "nccl", "hccl", "nixl", "mooncake", "kimi_ckpt_engine")


@dataclass
class Translation:
    faults: list[str] = field(default_factory=list)
    unused: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # keys, by the reason
    replaced: list[str] = field(default_factory=list)  # the settings that ask for other engines
    chose_sft: str | None = None  # the key that did
    asynchronous: dict[str, Any] = field(default_factory=dict)  # what the keys of an asynchronous trainer came to

    def notes(self, most_keys: int | None = 8) -> Iterator[str]:
        if self.chose_sft:
            yield f"{self.chose_sft} is a key of verl's SFT trainer, so this run has flow={VERL_SFT_FLOW}"
        if self.replaced:
            yield f"{', '.join(self.replaced)}: megaflow trains with Megatron-Core and samples with SGLang instead"
        if self.asynchronous:
            settings = ", ".join(f"{key}={value}" for key, value in self.asynchronous.items())
            yield f"verl's asynchronous trainer is {settings} here, and sampling runs as far ahead as that bound allows"
        for reason, keys in self.unused.items():
            more = f" and {len(keys) - most_keys} more" if most_keys and len(keys) > most_keys else ""
            yield f"no meaning here, since {reason}: {', '.join(keys[:most_keys])}{more}"


def renamed(settings: Iterable[Setting], result: Translation) -> Iterator[Setting]:
    """Yield the settings in today's spellings and in the same order, so that the later of two spellings wins."""
    given = dict(settings := list(settings))
    of_sft = [key for key in given if _matches(key, _RULES["imply_sft"])]
    # Beside keys of RL, `optim.lr` is a slip for `actor.optim.lr`, and must not turn the run into another.
    is_slip = given["flow"] == VERL_PPO_FLOW if "flow" in given else any(key.startswith(_OF_RL) for key in given)
    if of_sft and not is_slip and "flow" not in given:
        result.chose_sft = of_sft[0]
        yield "flow", VERL_SFT_FLOW
    for key, value in settings:
        name = "model_engine" if key in ("engine", "optim") else _renamed(key)  # the SFT trainer's config groups
        name = key if is_slip and key in of_sft else name
        if key == "rollout.checkpoint_engine.backend" and value in _TRANSPORTS:
            value = "auto"
        if _OVERRIDE in name and not is_known(name) and not is_foreign(name):
            name = name.replace(_OVERRIDE, _KWARGS)
        if (name == key and not key.endswith(".lr_warmup_steps")) or value is not None:
            yield name, value


def todays_name(key: str) -> str:
    return _LENGTHS.get(key) or _renamed(key)


def is_foreign(key: str) -> bool:
    """Say whether it is one of verl's keys that `translate` has to see to."""
    if key.endswith("_target_") or not is_known(key) or key.startswith(_OTHER_ENGINES):
        return _matches(key, _CONVERTED) or _missing(key) is not None or _reason(key) is not None
    return False


def translate(
    keys: Iterable[str], given: Collection[str], read: Callable[[str], Any], result: Translation
) -> Iterator[Setting]:
    """Yield the settings that foreign keys come to.

    `given` has all keys that are set, ours too. `read` gives any key's value, with interpolations resolved.
    """
    try:
        result.asynchronous = asynchronous_settings(given, read)
    except UserError as error:
        result.faults.append(str(error))
    yield from result.asynchronous.items()
    for key in keys:
        if key in ASYNCHRONOUS_KEYS:
            if not result.asynchronous:
                result.unused[_ARE_OFF].append(key)
        elif key.endswith("_target_") or not (_matches(key, _CONVERTED) or _missing(key)):
            result.unused[str(_reason(key))].append(key)
        elif missing := _missing(key):
            feature, off = missing
            if (value := read(key)) and (value.lower() if isinstance(value, str) else value) not in off:
                result.faults.append(f"{key}={value} cannot be had: megaflow does not have {feature}")
            else:
                result.unused[_ARE_OFF].append(key)
        else:
            yield from _converted(key, read, result)


def _converted(key: str, read: Callable[[str], Any], result: Translation) -> Iterator[Setting]:
    value = read(key)
    role = "critic" if key.startswith("critic.") else "actor"
    name = key.rpartition(".")[2]
    if _matches(key, _ENGINES):
        if value not in (None, "megatron", "sglang"):
            result.replaced.append(f"{key}={value}")
    elif key in _LENGTHS:
        yield from [(_LENGTHS[key], value)] if value is not None else []
    elif name == "min_lr_ratio":
        if isinstance(value, int | float) and isinstance(lr := read(f"{role}.optim.lr"), int | float):
            yield from [(f"{role}.optim.min_lr", value * lr)] if value else []
        elif value is not None:
            result.faults.append(f"{key}={value} should be a number")
    elif not isinstance(value, bool):
        result.faults.append(f"{key}={value} should be true or false")
    elif name == "use_dynamic_bsz":
        if value:  # as in verl, tokens alone then limit a micro-batch
            yield f"{role}.ppo_micro_batch_size_per_gpu", None
    elif name == "enable_gradient_checkpointing":
        if value and read(granularity := f"{role}{_OVERRIDE}recompute_granularity") is None:
            yield granularity, "full"
    elif not value:
        if key == "rollout.do_sample":
            result.faults.append(f"{key}=false is greedy decoding, which leaves nothing to learn from")
        yield from [_WHEN_FALSE[key]] if key in _WHEN_FALSE else []


def _renamed(key: str) -> str:
    for old, new in _RULES["renamed"].items():
        if key == old or key.startswith(f"{old}."):
            return _renamed(new + key.removeprefix(old))
    return key


def _missing(key: str) -> tuple[str, list[Any]] | None:
    rules = ((feature, pattern, off) for feature, keys in _RULES["missing"].items() for pattern, off in keys.items())
    return next(((feature, off) for feature, pattern, off in rules if fnmatchcase(key, pattern)), None)


def _reason(key: str) -> str | None:
    return next((reason for reason, patterns in _RULES["no_meaning"].items() if _matches(key, patterns)), None)


def _matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
